# The standard library has no JSON. Writing it takes this much.

const Fields = Vector{Pair{String,Any}}
const MAX_TEXT = 4096

"Text that is JSON already."
struct Encoded
    text::String
end

function json(io::IOBuffer, @nospecialize(value))
    if value isa Encoded
        write(io, value.text)
    elseif value isa Fields
        json_items(io, '{', value, '}')
    elseif value isa Pair{String,Any}
        json_text(io, value.first)
        write(io, ':')
        json(io, value.second)
    elseif value isa Vector{Any}
        json_items(io, '[', value, ']')
    elseif value === nothing
        write(io, "null")
    elseif value isa Integer
        print(io, value isa Bool ? value : string(value; base = 10))
    elseif value isa AbstractFloat
        number = Float64(value)::Float64
        print(io, isinf(number) ? (number > 0 ? "Infinity" : "-Infinity") : string(number))
    else
        json_text(io, String(string(value))::String)
    end
    return
end

function json_items(io::IOBuffer, opening::Char, items::Vector, closing::Char)
    write(io, opening)
    for (position, item) in enumerate(items)
        position > 1 && write(io, ',')
        json(io, item)
    end
    write(io, closing)
end

function json_text(io::IOBuffer, text::String)
    write(io, '"')
    for character in Iterators.take(text, MAX_TEXT)
        if !isvalid(character)
            write(io, '?')
        elseif character in ('"', '\\') || character < ' '
            write(io, "\\u", string(UInt16(character); base = 16, pad = 4))
        else
            write(io, character)
        end
    end
    write(io, '"')
end

function encode(@nospecialize(value))
    io = IOBuffer()
    json(io, value)
    return Encoded(String(take!(io)))
end
