# Events, with a digest of each tensor and the values of those that a capture may keep.

const MAX_EXPANDED = 2^26  # elements of a sparse or lazy array, which has to be written out in full
const SMALL = 2^16  # bytes
const STEPS_MEASURED, MEASURED_EVERY = 100, 10

"An array or a number, with what it is to a model. `holds` takes the values of `Holds` in bisect_repro/trace/events.py."
struct Tensor
    name::String
    value::Any
    holds::String
end

"A capture never keeps the values of `inputs`. `only_digests` says the same of `outputs`."
function send_event(
    kind::String, op::String, stack::Int, outputs::Vector{Tensor};
    inputs::Vector{Tensor} = Tensor[], arguments::Fields = Fields(), only_digests::Bool = false,
)
    read = Any[describe(tensor, 0) for tensor in inputs]
    limit = only_digests ? 0 : is_measured() ? typemax(Int) : SMALL
    written = Any[describe(tensor, limit) for tensor in outputs]
    send("event", "kind" => kind, "op" => op, "stack" => stack,
        "inputs" => read, "outputs" => written, "arguments" => arguments)
end

"The values of large tensors are sent in the first steps that are recorded, and then in every tenth."
is_measured() = FEED.steps_recorded < STEPS_MEASURED || FEED.steps_recorded % MEASURED_EVERY == 0

"The fields of a tensor. Its values are sent first, if they take fewer than `limit` bytes."
function describe(tensor::Tensor, limit::Int)
    shape = reverse!(Any[size(tensor.value)...])  # which makes it row-major
    fields = Pair{String,Any}["name" => tensor.name, "shape" => shape, "holds" => tensor.holds]
    array = readable(tensor.value)
    if array === nothing
        say_unseen("The values of a $(type_name(tensor.value)) were not read.")
        return push!(fields, "dtype" => "other")
    end
    push!(fields, "dtype" => dtype(eltype(array)), "digest" => digest(array))
    sizeof(array) < limit || return fields
    send("bytes", "size" => sizeof(array))
    GC.@preserve array unsafe_write(FEED.io::IOStream, Ptr{UInt8}(pointer(array)), sizeof(array))
    return push!(fields, "sent" => true)
end

"A plain array with the same values, or nothing for such things as dual numbers."
function readable(@nospecialize(value))
    element = eltype(value)
    is_plain = isconcretetype(element) ? dtype(element) !== nothing : all(item -> dtype(typeof(item)) !== nothing, value)
    is_plain && (value isa StridedArray || length(value) <= MAX_EXPANDED) || return nothing
    return dense(value, "")
end
