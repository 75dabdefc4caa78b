# The two files of a stream, and the lines that say how the run is set.

const STATE_AT_LOAD = Ref("")

mutable struct Generator
    const name::String
    const rng::AbstractRNG
    state::String
end

"A recording in progress. Get one from `BisectRepro.start`."
Base.@kwdef mutable struct Run
    lines::Union{Nothing,IOStream} = nothing  # nothing while there is nowhere to write
    bytes::Union{Nothing,IOStream} = nothing
    offset::Int = 0
    steps::Int = 0
    blas_threads::Int = 0
    const reverse_dims::Bool = true
    const stop_after::Int = something(tryparse(Int, get(ENV, "BISECT_REPRO_STOP_AFTER", "")), typemax(Int))
    const task::Task = current_task()
    const generators::Vector{Generator} = Generator[]
    const stacks::Stacks = Stacks()
    const lock::ReentrantLock = ReentrantLock()
end

recording(run::Run) = run.lines !== nothing

Base.show(io::IO, run::Run) = print(io, "BisectRepro.Run(", recording(run) ? "step $(run.steps)" : "not recording", ")")

function open_stream(path::String, reverse_dims::Bool)
    run = Run(; lines = open(path, "w"), bytes = open(splitext(path)[1] * ".bin", "w"), reverse_dims)
    write_line(run, "type" => "start", "version" => 1, "command" => command_line(), "folder" => pwd())
    foreach(each -> setting(run, each...), fixed_settings())
    push!(run.generators, Generator(DEFAULT_GENERATOR, Random.default_rng(), STATE_AT_LOAD[]))
    write_line(run, "type" => "generator", "name" => DEFAULT_GENERATOR, "state" => STATE_AT_LOAD[],
        "fix" => "import Random\nRandom.seed!(0)", "seedable" => true)
    flush_stream(run)
    return run
end

setting(run::Run, name::String, @nospecialize(value), cause::String, fix::String) =
    write_line(run, "type" => "setting", "name" => name, "value" => value, "cause" => cause, "fix" => fix)

write_line(run::Run, @nospecialize(fields::Pair...)) = write_line(run, Pair{String,Any}[fields...])
write_line(run::Run, fields::Fields) = write(run.lines::IOStream, encode(fields).text * "\n")

"Bytes first: a line is of no use without them."
flush_stream(run::Run) = (flush(run.bytes::IOStream); flush(run.lines::IOStream))

"Write the array's bytes as they lie in memory, and return the fields that describe them."
function write_tensor(run::Run, @nospecialize(array::Array))
    shape, offset = Any[size(array)...], run.offset
    run.offset += (GC.@preserve array unsafe_write(run.bytes::IOStream, Ptr{UInt8}(pointer(array)), sizeof(array)))::Int
    fields = Pair{String,Any}["dtype" => dtype(eltype(array)), "shape" => shape, "offset" => offset]
    run.reverse_dims ? reverse!(shape) : push!(fields, "order" => "F")
    return fields
end

fingerprint(rng::AbstractRNG) = join(next_draws(rng), " ")

function write_changes(run::Run, stack::Encoded)
    if BLAS.get_num_threads() != run.blas_threads
        run.blas_threads = BLAS.get_num_threads()
        setting(run, "BLAS threads", run.blas_threads, "threads", "LinearAlgebra.BLAS.set_num_threads({})")
    end
    for generator in run.generators
        # Each task has a default generator of its own.
        generator.rng isa Random.TaskLocalRNG && current_task() !== run.task && continue
        state = fingerprint(generator.rng)::String
        state == generator.state && continue
        generator.state = state
        write_line(run, "type" => "generator", "name" => generator.name, "state" => state, "stack" => stack)
    end
end

"Call `action` if the run is being recorded. A failure, such as a full disk, ends the recording and not the run."
function writing(@nospecialize(action), run::Run)
    @lock run.lock try
        recording(run) && action()
    catch error
        error isa InterruptException && rethrow()
        run.lines = nothing
        println(stderr, "bisect-repro: recording stopped at step $(run.steps) ($(sprint(showerror, error))). The run goes on.")
    end
    return
end
