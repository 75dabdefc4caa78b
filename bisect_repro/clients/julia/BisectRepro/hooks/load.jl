# Given to Julia as `-L load.jl`. It starts the hooks, and leaves no name in Main and no entry on the load path.

let load_path = copy(LOAD_PATH)
    # A worker of Distributed, or a Julia that builds a system image.
    is_helper = Base.JLOptions().worker != 0 || ccall(:jl_generating_output, Cint, ()) != 0
    if isdir(get(ENV, "BISECT_REPRO_FEEDS", "")) && !is_helper
        try
            copy!(LOAD_PATH, [@__DIR__, "@stdlib"])
            package = Base.PkgId(Base.UUID("7d0c51c4-3f0e-4b8e-9a57-6f1b2c9e84d3"), "BisectReproHooks")
            # Julia may announce that it precompiles them, and that is no output of the script's.
            hooks = redirect_stderr(() -> Base.require(package), devnull)
            Base.invokelatest(() -> hooks.start())
        catch error
            println(stderr, "bisect-repro: Julia is not recorded (", sprint(showerror, error), "). The run goes on.")
        finally
            copy!(LOAD_PATH, load_path)
        end
    end
end
