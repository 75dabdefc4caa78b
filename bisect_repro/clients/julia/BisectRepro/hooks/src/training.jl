# The loss, and the updates with all that goes into them.

const TRAINED = Dict{String,Any}()  # the weights after the latest update of each model

"Around the forward pass of a gradient."
struct ForwardPass <: Hook end

struct Pass
    calls::Int  # how many layer calls it began in
    depth::Int  # how many other passes it began in
end

function before(::ForwardPass, @nospecialize(_::Tuple))
    put_back()
    DIFFERENTIATING[] += 1
    return Pass(length(CALLS), DIFFERENTIATING[] - 1)
end

function after(pass::Pass, @nospecialize(result))
    abandon(pass)
    value = first(result)
    loss = value isa Union{Tuple,NamedTuple} && !isempty(value) ? first(value) : value
    (loss isa Real && pass.calls == pass.depth == 0 && is_wanted()) || return
    stack = stack_here()
    poll_generators(stack)
    enter(Scope(phase = "forward"))
    send_event("loss", "loss", stack, [Tensor("loss", loss, "")])
    enter(Scope())
end

function abandon(pass::Pass)
    DIFFERENTIATING[] = pass.depth
    close_calls(pass.calls)
end

"From now on, steps are updates and not model calls."
function optimizer_found()
    FEED.has_optimizer && return
    FEED.has_optimizer, FEED.steps_recorded = true, 0
    send("step", "at" => "optimizer")
end

"A hook on an update. Each kind has methods of `read_update` and `updated_weights`."
abstract type UpdateHook <: Hook end

struct Update
    hook::UpdateHook
    arguments::Tuple
    stack::Int
end

function before(hook::UpdateHook, @nospecialize(arguments::Tuple))
    optimizer_found()
    is_wanted() || return Update(hook, arguments, NO_STACK)
    stack = stack_here()
    (; model, gradients, state, settings) = read_update(hook, arguments)
    poll_generators(stack)
    enter(Scope(phase = "optimizer", model = model))
    send_event("state", "gradients", stack, tensors(gradients, "", "gradient"))
    moments = tensors(state, "", "optimizer state")
    send_event("state", "optimizer state", stack, moments; arguments = settings, only_digests = true)
    return Update(hook, arguments, stack)
end

function after(update::Update, @nospecialize(result))
    model, weights = updated_weights(update.hook, update.arguments, result)
    TRAINED[model] = weights
    enter(Scope(phase = "optimizer", model = model))
    poll_generators(update.stack)
    if is_wanted()
        parameters = filter(tensor -> tensor.holds == "parameter", state_tensors(nodes(weights; sorted = true)))
        send_event("state", "update", update.stack, parameters; only_digests = true)
        FEED.steps_recorded += 1
    end
    FEED.updates += 1
    end_step("update")
end

abandon(::Update) = enter(Scope())

"What the last sequence left in a recurrent layer is no result of the training. Any call that uses it is recorded."
is_recurrent_state(tensor::Tensor) = tensor.holds == "buffer" && occursin(r"(^|\.)state(\.\d+)*$", tensor.name)

"The script may change the weights after its last update."
function look_at_final_state()
    put_back()
    FEED.steps_recorded = 0  # so that the values are sent
    for model in sort!(collect(keys(TRAINED)))
        enter(Scope(model = model))
        state = state_tensors(nodes(TRAINED[model]; sorted = true))
        send_event("state", "final state", NO_STACK, filter(!is_recurrent_state, state))
    end
end
