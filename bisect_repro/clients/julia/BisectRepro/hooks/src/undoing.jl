# The remedy for state that a model call leaves behind: the calls from some lines leave the model as it was.

const UNDO_AT = String[]
const PUT_BACK = Function[]  # each restores one field or array

"A constant, so that in other runs the remedy has no effect on the types that Julia infers."
is_undoing() = false

function prepare_undoing()
    append!(UNDO_AT, requests("BISECT_REPRO_UNDO_AT"))
    isempty(UNDO_AT) && return
    Base.delete_method(only(methods(is_undoing)))
    @eval is_undoing() = true
end

is_undone(@nospecialize(call)) = call isa Call && call.is_outermost && is_at(call.stack, UNDO_AT)

"""
Call this as a model call begins.

If only a part of the model is hooked, the user's code assigns the new state after that part has returned. So the state
is put back only once other work begins.
"""
function save_or_put_back(@nospecialize(model), stack::Int)
    is_at(stack, UNDO_AT) || return put_back()
    isempty(PUT_BACK) || return
    for (; value, is_trained) in nodes(model; sorted = true)
        if value isa DenseArray && holds_numbers(value)
            is_trained || save_values(value)
        elseif ismutable(value) && !is_leaf(value) && !(value isa Union{AbstractArray,AbstractDict})
            save_fields(value)
        end
    end
end

function save_values(array::DenseArray)
    values = copy(array)
    push!(PUT_BACK, () -> copy!(array, values))
end

function save_fields(@nospecialize(layer))
    for name in fieldnames(typeof(layer))
        (isdefined(layer, name) && !isconst(typeof(layer), name)) || continue
        value = getfield(layer, name)
        push!(PUT_BACK, () -> setfield!(layer, name, value))
    end
end

function put_back()
    foreach(restore -> restore(), PUT_BACK)
    empty!(PUT_BACK)
end
