# The user's own frames, with the text of their lines: a reader of the capture may not have the files.

const MAX_FRAMES = 32
const MAX_STACKS = 10_000

struct Stacks
    folder::String
    known::Dict{UInt,Any}
    sources::Dict{String,Union{Nothing,Vector{String}}}  # nothing for a file that is not the user's
end

Stacks() = Stacks(joinpath(pwd(), ""), Dict(), Dict())

"What `describe` makes of the user's frames. Looking up the lines takes milliseconds, so it is done once for each stack."
function current_stack(stacks::Stacks, describe = encode)
    trace = backtrace()
    key = UInt(0)
    for frame in trace
        key = hash(objectid(frame), key)
    end
    length(stacks.known) > MAX_STACKS && empty!(stacks.known)
    return get!(() -> describe(user_frames(stacks, trace)), stacks.known, key)
end

function user_frames(stacks::Stacks, trace::Vector)
    frames, last = Any[], ("", 0)
    for frame in stacktrace(trace)
        file, name = String(frame.file), String(frame.func)
        lines = get!(() -> user_source(stacks, file), stacks.sources, file)
        (lines === nothing || frame.line < 1 || (file, frame.line) == last) && continue
        last = (file, frame.line)
        source = first(strip(get(lines, frame.line, "")), 300)
        # The names of closures hold a counter, which changes with the code that was loaded before.
        name = occursin('#', name) || name in ("top-level scope", "macro expansion") ? "" : name
        file = chopprefix(file, stacks.folder)
        push!(frames, Pair{String,Any}["file" => file, "line" => frame.line, "function" => name, "source" => source])
        length(frames) == MAX_FRAMES && break
    end
    return frames
end

function user_source(stacks::Stacks, file::String)
    startswith(file, r"REPL\[|In\[") && return String[]
    (isabspath(file) && isfile(file) && !in_library(stacks, file)) || return nothing
    return try
        readlines(file)
    catch
        String[]
    end
end

"A package is the user's own if it holds the working folder or lies in it, and is not an installed one."
function in_library(stacks::Stacks, file::String)
    installed = [[joinpath(depot, "packages") for depot in DEPOT_PATH]; dirname(Sys.STDLIB); dirname(@__DIR__)]
    any(folder -> startswith(file, joinpath(folder, "")), installed) && return true
    return any(Base.loaded_modules_array()) do package
        source = pathof(package)
        source === nothing && return false
        folder = joinpath(dirname(dirname(source)), "")
        own = startswith(stacks.folder, folder) || startswith(folder, stacks.folder)
        return !own && any(code -> startswith(file, joinpath(code, "")), (dirname(source), folder * "ext"))
    end
end
