# Hooks each package as it is loaded, and notes its version.

include("packages/flux.jl")
include("packages/lux.jl")
include("packages/optimisers.jl")
include("packages/zygote.jl")
include("packages/others.jl")

const PACKAGES = Dict{Symbol,Function}(
    :Flux => hook_flux,
    :Lux => hook_lux,
    :Optimisers => hook_optimisers,
    :Zygote => hook_zygote,
    :Enzyme => turn_layers_off,
    :Mooncake => turn_layers_off,
    :Reactant => turn_updates_off,  # it loads Enzyme
    :CUDA => note_gpu,
    :AMDGPU => note_gpu,
    :Metal => note_gpu,
    :BisectRepro => client -> hook_function(client, :open_stream, ClientStart()),
)

const LOADED = Base.IdSet{Module}()

function hook_new_packages()
    for package in Base.loaded_modules_array()
        package in LOADED && continue
        push!(LOADED, package)
        note_version(package)
        hook = get(PACKAGES, nameof(package), nothing)
        hook === nothing || Base.invokelatest(hook, package)
    end
end

function note_version(package::Module)
    source = pathof(package)
    (source === nothing || package === (@__MODULE__) || startswith(source, dirname(Sys.STDLIB))) && return
    is_extension = basename(dirname(source)) != "src"
    version = is_extension ? nothing : pkgversion(package)
    version === nothing || send_facts(Pair{String,Any}[string(nameof(package)) => string(version)])
end

"Hook those methods of a function that its own package defines."
function hook_function(package::Module, name::Symbol, hook::Hook, arguments::Type...)
    found = methods_for(Tuple{typeof(getproperty(package, name)),arguments...,Vararg})
    own = filter(method -> method.module === package && method.sig <: Tuple{Any,arguments...,Vararg}, found)
    isempty(own) && say_unseen("This release's $(nameof(package)).$name is not known, so its calls were not recorded.")
    foreach(method -> intercept(method, hook), own)
end

"The structs that a package defines, closures aside."
function types_in(package::Module)
    found = Type[]
    for name in names(package; all = true)
        (isdefined(package, name) && !Base.isdeprecated(package, name)) || continue
        type = getglobal(package, name)
        body = Base.unwrap_unionall(type)
        is_own = body isa DataType && parentmodule(body) === package && isstructtype(body)
        is_own && !(type <: Function) && push!(found, type)
    end
    return found
end
