"""
Records an unmodified Julia program for bisect-repro, which has Julia load `../load.jl` before the script.

It writes the feed that bisect_repro/feeds/messages.py describes. Only the files in packages/ name anything in Flux,
Lux, Zygote or Optimisers, and only intercept.jl depends on how Julia stores a method.
"""
module BisectReproHooks

using LinearAlgebra: BLAS
using Random: Random, AbstractRNG, TaskLocalRNG

include("../../src/json.jl")
include("../../src/trees.jl")
include("../../src/stacks.jl")
include("../../src/process.jl")

include("feed.jl")
include("digest.jl")
include("events.jl")
include("intercept.jl")
include("generators.jl")
include("models.jl")
include("layers.jl")
include("undoing.jl")
include("training.jl")
include("packages.jl")

"Open the feed and put the hooks in place. A second call does nothing."
function start()
    isempty(FEED.path) || return
    open_feed(joinpath(ENV["BISECT_REPRO_FEEDS"], "julia-$(getpid())-$(time_ns()).feed"))
    atexit(status -> guarded(finish, status))
    guarded(watch_generators)
    guarded(prepare_undoing)
    guarded(hook_new_packages)
    push!(Base.package_callbacks, _ -> guarded(hook_new_packages))
    return
end

function finish(status::Integer)
    if current_task() === Base.roottask
        poll_generators(NO_STACK)
        status == 0 && look_at_final_state()
    end
    close_feed("end", "error" => status == 0 ? "" : "exit status $status")
end

ccall(:jl_generating_output, Cint, ()) == 1 && include("warm_up.jl")

end
