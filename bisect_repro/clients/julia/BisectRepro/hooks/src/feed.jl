# The file that the hooks write, and the guard that keeps a fault of ours from the training.

const NO_STACK = 0
const MAX_UNREAD = 2^25  # bytes
const PATIENCE = 60  # seconds to wait for the reader

"The part of the program that an event belongs to."
Base.@kwdef struct Scope
    phase::Union{Nothing,String} = nothing
    model::Union{Nothing,String} = nothing
    layer::Union{Nothing,String} = nothing
    mode::Union{Nothing,String} = nothing
end

Base.@kwdef mutable struct Feed
    io::Union{Nothing,IOStream} = nothing  # nothing once the recording has ended
    path::String = ""
    scope::Scope = Scope()
    stacks::Stacks = Stacks("", Dict(), Dict())
    lines::Vector{Vector{String}} = []  # for each stack, its frames as "file:line"
    said::Set{String} = Set()
    blas_threads::Int = 0
    updates::Int = 0
    steps_recorded::Int = 0
    windows::Vector{UnitRange{Int}} = []  # the updates to record, or none for all
    has_optimizer::Bool = false
    whole_models_only::Bool = false
    const lock::ReentrantLock = ReentrantLock()
end

const FEED = Feed()

function open_feed(path::String)
    FEED.io, FEED.path, FEED.stacks = open(path, "w"), path, Stacks()
    FEED.windows = map(window, split(get(ENV, "BISECT_REPRO_STEPS", "")))
    FEED.whole_models_only = get(ENV, "BISECT_REPRO_LEVEL", "") == "steps"
    send("start", "hooks" => "julia", "process" => getpid(), "command" => command_line(),
        "folder" => pwd(), "sources" => "", "digest" => "xxh64")
    send("frames", "number" => NO_STACK, "frames" => Any[])
    send_facts(Pair{String,Any}[name => value for (name, value) in fixed_settings()])
    note_blas_threads()
    flush(FEED.io)
end

function window(text::AbstractString)
    start, stop = split(text, ':')
    return parse(Int, start):(isempty(stop) ? typemax(Int) - 1 : parse(Int, stop) - 1)
end

"Send the last message."
function close_feed(type::String, @nospecialize(fields::Pair...))
    io = FEED.io::IOStream
    try
        send(type, fields...)
    finally
        FEED.io = nothing
        close(io)
    end
end

"Whether the step that is under way is one of those to record."
is_wanted() = !FEED.has_optimizer || isempty(FEED.windows) || any(steps -> FEED.updates in steps, FEED.windows)

"Call `action` if the run is being recorded, and return its result. A failure ends the recording and not the run."
function guarded(@nospecialize(action), @nospecialize(arguments...))
    @lock FEED.lock try
        return FEED.io === nothing ? nothing : action(arguments...)
    catch error
        error isa InterruptException && rethrow()
        give_up(first(split(sprint(showerror, error), '\n')))
        return nothing
    end
end

function give_up(reason::AbstractString)
    println(stderr, "bisect-repro: recording stopped at step $(FEED.updates) ($reason). The run goes on.")
    try
        close_feed("end", "error" => "the recording failed: $reason")
    catch  # as on a full disk. A feed with no end reads as cut short too
    end
end

function send(type::String, @nospecialize(fields::Pair...))
    message = Pair{String,Any}["type" => type]
    for field in fields
        push!(message, field)
    end
    write(FEED.io::IOStream, encode(message).text, '\n')
    return
end

send_facts(values::Fields) = send("facts", "values" => values)

function note_blas_threads()
    threads = BLAS.get_num_threads()
    threads == FEED.blas_threads && return
    FEED.blas_threads = threads
    send_facts(Pair{String,Any}["BLAS threads" => threads])
end

"Have the report say, once, that something was not observed."
function say_unseen(text::String)
    text in FEED.said && return
    push!(FEED.said, text)
    send("unseen", "text" => text)
end

function enter(scope::Scope)
    scope == FEED.scope && return
    FEED.scope = scope
    send("scope", "phase" => scope.phase, "model" => scope.model, "module" => scope.layer, "mode" => scope.mode)
end

"End a model call or an update, and end the process if `check` has seen enough."
function end_step(at::String)
    enter(Scope())
    send("step", "at" => at)
    flush(FEED.io::IOStream)
    wait_for_reader()
    if isfile(beside_feed("stop"))
        ccall(:_exit, Cvoid, (Cint,), 0)  # `exit` would run the script's own handlers, as if it had finished
    end
end

beside_feed(suffix::String) = chopsuffix(FEED.path, "feed") * suffix

"Otherwise a fast training would fill the disk with what has not been read."
function wait_for_reader()
    deadline = time() + PATIENCE
    while position(FEED.io::IOStream) - filesize(beside_feed("read")) > MAX_UNREAD && !isfile(beside_feed("stop"))
        time() < deadline || error("nothing reads the recording")
        Libc.systemsleep(0.005)  # `sleep` would let the script's other tasks run
    end
end

"The number of the stack that leads here."
stack_here() = current_stack(FEED.stacks, send_frames)::Int

function send_frames(frames::Vector{Any})
    places = Any[Any[fields[1].second, fields[2].second, fields[3].second] for fields in frames]
    push!(FEED.lines, String["$file:$line" for (file, line) in places])
    send("frames", "number" => length(FEED.lines), "frames" => places)
    return length(FEED.lines)
end

"Whether a stack passes through one of these lines."
is_at(stack::Int, lines::Vector{String}) = stack != NO_STACK && any(in(lines), FEED.lines[stack])
