# Enzyme, Mooncake and Reactant compile the whole of a model's code, and would try to compile the hooks with it.

const TURNED_OFF = Type[]

function turn_off(package::Module, hooks::Type, what::String)
    say_unseen("$(nameof(package)) is loaded, so $what were not recorded.")
    hooks in TURNED_OFF && return
    push!(TURNED_OFF, hooks)
    @eval is_on(::$hooks) = false
end

turn_layers_off(package::Module) = turn_off(package, LayerHook, "model calls and layers")
turn_updates_off(package::Module) = turn_off(package, UpdateHook, "updates")

# On a GPU, arrays are copied to the host to be read. Nothing else is.

note_gpu(package::Module) = say_unseen("$(nameof(package))'s own generators and settings were not recorded.")

# The client records by itself once the script calls `start`.

struct ClientStart <: Hook end

# In whichever task it does so.
function before_in_main_task(::ClientStart, @nospecialize(_::Tuple))
    close_feed("withdrawn")
    return nothing
end
