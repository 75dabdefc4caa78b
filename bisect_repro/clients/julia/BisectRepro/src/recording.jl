# What a script calls. Each function returns the value it was given, and does nothing while nothing is recorded.

const PHASES = (:setup, :data, :forward, :backward, :optimizer)

"""
    run = BisectRepro.start([path]; force = false, reverse_dims = true)
    BisectRepro.start(run -> ..., [path]; ...)

Begin a recording, which ends with the function, with `finish`, or with the process.

Under `bisect-repro capture` or `bisect-repro check` it goes to that command. Otherwise it goes to `path`, such as
"a.jsonl", for `bisect-repro import`. With neither, nothing is recorded.

Dimensions are reversed, as in HDF5.jl, so that the samples of a batch are its rows and activations line up with
PyTorch's. `reverse_dims = false` keeps Julia's shapes, for arrays that have one sample to a row already.
"""
function start(path::Union{Nothing,AbstractString} = nothing; force::Bool = false, reverse_dims::Bool = true)
    folder = get(ENV, "BISECT_REPRO_STREAMS", "")
    if isdir(folder)
        names = (joinpath(folder, "julia-$(getpid())-$number.jsonl") for number in Iterators.countfrom())
        path = first(Iterators.filter(!ispath, names))
    elseif path === nothing
        return Run()
    elseif !endswith(path, ".jsonl")
        throw(ArgumentError("the path of a stream must end in .jsonl, and $path does not"))
    elseif !force && (ispath(path) || ispath(splitext(path)[1] * ".bin"))
        throw(ArgumentError("$path or its .bin file already exists. Choose another name, or pass force = true"))
    end
    run = open_stream(String(path), reverse_dims)
    atexit(status -> finish(run; error = status == 0 ? "" : "exit status $status"))
    return run
end

function start(train::Function, arguments...; options...)
    run = start(arguments...; options...)
    try
        return train(run)
    catch error
        finish(run; error = string(nameof(typeof(error))))
        rethrow()
    finally
        finish(run)
    end
end

"End the recording. With an `error`, the run counts as cut short."
function finish(run::Run; error::String = "")
    writing(run) do
        write_line(run, "type" => "end", "error" => error)
        close(run.bytes::IOStream)
        close(run.lines::IOStream)
        run.lines = nothing
    end
end

"""
    record!(run, name, value; inputs = (;), phase = :forward)

Record a result: an array, a number, or a tree of them. `inputs` names the arrays, numbers and symbols that it was
computed from. `phase` is one of $(join(repr.(PHASES), ", ")).
"""
function record!(run::Run, name::AbstractString, @nospecialize(value); @nospecialize(inputs = (;)), phase::Symbol = :forward)
    phase in PHASES || throw(ArgumentError("unknown phase :$phase. Choose from $(join(repr.(PHASES), ", "))"))
    if !(inputs isa Union{NamedTuple,AbstractDict})
        throw(ArgumentError("inputs must have names, as in inputs = (; x, W)"))
    end
    return emit(run, Pair{String,Any}["type" => "record", "name" => nonempty(name), "phase" => phase], value, inputs)
end

"Record values that come from outside the model, such as a batch."
data!(run::Run, name::AbstractString, @nospecialize(value)) =
    emit(run, Pair{String,Any}["type" => "data", "name" => nonempty(name)], value)

"Record what one step leaves for the next: recurrent state, running statistics, an optimiser's moments."
state!(run::Run, name::AbstractString, @nospecialize(value)) =
    emit(run, Pair{String,Any}["type" => "state", "name" => name], value)

"Record the weights as they stand, such as before the first step."
parameters!(run::Run, @nospecialize(tree)) = emit(run, Pair{String,Any}["type" => "parameters"], tree)

"Record the weights' gradients, in a tree like theirs."
gradients!(run::Run, @nospecialize(tree)) = emit(run, Pair{String,Any}["type" => "gradients"], tree)

"Note hyperparameters, as in `config!(run; rate = 0.1)`. One that differs is blamed only once a value differs too."
function config!(run::Run; values...)
    fields = Pair{String,Any}[String(name) => value for (name, value) in values]
    writing(() -> write_line(run, "type" => "config", "values" => fields, "stack" => current_stack(run.stacks)), run)
end

"End a step, and record the updated weights if they are given."
function step!(run::Run, @nospecialize(parameters = nothing))
    if parameters === nothing
        writing(() -> write_line(run, "type" => "step"), run)
    else
        emit(run, Pair{String,Any}["type" => "step"], parameters)
    end
    writing(() -> flush_stream(run), run)
    run.steps += 1
    recording(run) && run.steps >= run.stop_after && exit(0)  # `check` needs only so many steps
    return parameters
end

"Watch a generator of your own. The default one is always watched."
function generator!(run::Run, name::AbstractString, rng::AbstractRNG)
    applicable(copy, rng) || throw(ArgumentError("cannot watch a $(typeof(rng)): it has no state to copy"))
    writing(run) do
        generator = Generator("the generator $name", rng, fingerprint(rng))
        push!(filter!(other -> other.name != generator.name, run.generators), generator)
        write_line(run, "type" => "generator", "name" => generator.name, "state" => generator.state,
            "stack" => current_stack(run.stacks))
    end
    return rng
end

nonempty(name::AbstractString) = isempty(name) ? throw(ArgumentError("the name must not be empty")) : name

"The leaves of a tree that are recorded. Flux's extension narrows this to a model's trainable arrays."
tensors(@nospecialize(tree)) = filter!(leaf -> !(leaf.second isa Opaque), leaves(tree))

function emit(run::Run, fields::Fields, @nospecialize(value), @nospecialize(inputs = (;)))
    recording(run) || return value
    found = tensors(value)::Fields
    if isempty(found) && value isa Union{Opaque,AbstractArray{<:Opaque}} && value !== nothing
        throw(ArgumentError("cannot record a $(typeof(value)): it holds no numbers"))
    end
    outputs = Pair{String,Any}[path => dense(leaf, isempty(path) ? "the value" : path) for (path, leaf) in found]
    given = Pair{String,Any}[path => as_input(leaf, path) for (path, leaf) in leaves(inputs)]
    if !(allunique(first.(outputs)) && allunique(first.(given)))
        throw(ArgumentError("cannot record two values that have the same path"))
    end
    writing(run) do
        stack = current_stack(run.stacks)
        write_changes(run, stack)
        isempty(given) || push!(fields, "inputs" => write_tensors(run, given))
        written = write_tensors(run, outputs)
        push!(fields, length(written) == 1 && isempty(written[1].first) ? "value" => written[1].second : "values" => written)
        write_line(run, push!(fields, "stack" => stack))
    end
    return value
end

function as_input(@nospecialize(leaf), path::String)
    leaf isa Union{Nothing,Real,Symbol,AbstractString,AbstractChar,Enum,Type} && return leaf
    # What the others print as can hold an address, a counter or a state that the generator lines cover.
    return leaf isa Opaque ? nothing : dense(leaf, path)
end

write_tensors(run::Run, found::Fields) =
    Pair{String,Any}[path => leaf isa Array ? write_tensor(run, leaf) : leaf for (path, leaf) in found]
