# Finds the arrays and numbers in tuples, named tuples, dictionaries and structs, each under its dotted path.

const MAX_DEPTH = 32
const DTYPES = IdDict{Any,String}(
    Bool => "bool",
    Int8 => "int8", Int16 => "int16", Int32 => "int32", Int64 => "int64",
    UInt8 => "uint8", UInt16 => "uint16", UInt32 => "uint32", UInt64 => "uint64",
    Float16 => "float16", Float32 => "float32", Float64 => "float64",
    ComplexF32 => "complex64", ComplexF64 => "complex128",
)
const Opaque = Union{Nothing,Symbol,AbstractString,AbstractChar,Function,Type,Module,AbstractRNG,IO,Task,Ptr,Enum}

"The field in which `watch` keeps a layer. It is no part of a path, in a model or in its gradient."
const WRAPPED = :watched_layer

function leaves(@nospecialize(tree), path::String = "", found::Fields = Fields(), depth::Int = 0)
    depth > MAX_DEPTH && throw(ArgumentError("cannot record $(first(path, 60)): it is nested too deeply, or contains itself"))
    if tree isa Union{Number,Opaque} || holds_numbers(tree)
        push!(found, path => tree)
    else
        for (key, child) in children(tree)::Fields
            leaves(child, join_path(path, key), found, depth + 1)
        end
    end
    return found
end

join_path(path::String, key::String) = isempty(path) || isempty(key) ? path * key : "$path.$key"

function holds_numbers(@nospecialize(value))
    value isa AbstractArray || return false
    return eltype(value) <: Union{Number,Missing} || all(item -> item isa Number, value)
end

function children(@nospecialize(node))
    if node isa AbstractDict
        return sort!(Pair{String,Any}[string(key) => child for (key, child) in node]; by = first)
    elseif node isa AbstractArray
        return Pair{String,Any}[string(position) => child for (position, child) in enumerate(node)]
    elseif node isa AbstractSet
        throw(ArgumentError("cannot record a set, whose order means nothing. Sort it first"))
    end
    return fields_of(node)
end

# With plain loops: a comprehension would be compiled anew for each type of layer.
function fields_of(@nospecialize(node))
    defined = Int[]
    for position in 1:nfields(node)
        isdefined(node, position) && push!(defined, position)
    end
    found = Fields()
    for position in defined
        key = node isa Tuple ? string(position) : field_key(fieldname(typeof(node), position)::Symbol, length(defined))
        push!(found, Pair{String,Any}(key, getfield(node, position)))
    end
    return found
end

# A Chain keeps its layers in its one field, and its first layer should be "1" and not "layers.1".
field_key(name::Symbol, fields::Int) = name === WRAPPED || (name === :layers && fields == 1) ? "" : String(name)

"A plain array with the same values: this copies a view, a sparse matrix or an array on a GPU."
function dense(@nospecialize(value), path::String)
    array = value isa Array ? value : value isa Number ? fill(value) : Array(value)
    if !isconcretetype(eltype(array))
        array = isempty(array) ? zeros(size(array)) : convert(Array{mapreduce(typeof, promote_type, array)}, array)
    end
    dtype(eltype(array)) === nothing && throw(ArgumentError("cannot record $path: it holds $(eltype(array)) values"))
    return array
end

function dtype(@nospecialize(T))
    return get(DTYPES, T, T isa DataType && nameof(T) === :BFloat16 ? "bfloat16" : nothing)
end
