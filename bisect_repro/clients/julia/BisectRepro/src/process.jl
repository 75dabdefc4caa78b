# How this process was started and set, and the state of its generators.

const DEFAULT_GENERATOR = "Julia's default generator"
const SAME_MACHINE = "Run both on the same hardware and versions, or compare with --tolerant."

function command_line()
    isfile("/proc/self/cmdline") || return Any["julia", PROGRAM_FILE, ARGS...]
    return collect(Any, split(chopsuffix(read("/proc/self/cmdline", String), "\0"), '\0'))
end

"The settings that change rounding and hold for the whole run, each with its name, value, cause and fix."
function fixed_settings()
    options = Base.JLOptions()
    blas = join((basename(each.libname) for each in BLAS.get_config().loaded_libs), ", ")
    bounds = ("auto", "yes", "no")[options.check_bounds+1]
    return Tuple{String,Any,String,String}[
        ("Julia", string(VERSION), "platform", SAME_MACHINE),
        ("CPU", Sys.CPU_NAME, "platform", SAME_MACHINE),
        ("BLAS", blas, "platform", SAME_MACHINE),
        ("Julia threads", Threads.nthreads(), "threads", "Start Julia with --threads={}."),
        ("Julia's optimization level", options.opt_level, "kernel-choice", "Start Julia with -O{}."),
        ("Julia's bounds checks", bounds, "kernel-choice", "Start Julia with --check-bounds={}."),
    ]
end

"What a copy would draw next. That works for any generator, and leaves the real one alone."
function next_draws(rng::AbstractRNG)
    twin = copy(rng)
    return rand(twin, UInt64), rand(twin, Float64)  # a Mersenne twister keeps a store of each
end

"The lines of one of the variables through which `check` asks for a remedy."
requests(variable::String) = String.(split(get(ENV, variable, ""), '\n'; keepempty = false))

seed_wanted(name::String) = name in requests("BISECT_REPRO_SEED")
