# XXH64 with a seed of 0. With a digest of their own, the hooks need not send the bytes of every tensor.

const PRIME_1, PRIME_2, PRIME_3 = 0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9
const PRIME_4, PRIME_5 = 0x85ebca77c2b2ae63, 0x27d4eb2f165667c5
const STRIPE = 32  # bytes: a word for each of four lanes

digest(@nospecialize(array::Array)) = GC.@preserve array xxh64(Ptr{UInt8}(pointer(array)), sizeof(array)::Int)

function xxh64(bytes::Ptr{UInt8}, size::Int)
    hash = (size < STRIPE ? PRIME_5 : digest_stripes(bytes, size ÷ STRIPE)) + size % UInt64
    position = size - size % STRIPE
    while position + 8 <= size
        hash = bitrotate(hash ⊻ mix(UInt64(0), word(UInt64, bytes + position)), 27) * PRIME_1 + PRIME_4
        position += 8
    end
    if position + 4 <= size
        hash = bitrotate(hash ⊻ (word(UInt32, bytes + position) * PRIME_1), 23) * PRIME_2 + PRIME_3
        position += 4
    end
    for rest in position:size-1
        hash = bitrotate(hash ⊻ (word(UInt8, bytes + rest) * PRIME_5), 11) * PRIME_1
    end
    hash = (hash ⊻ (hash >> 33)) * PRIME_2
    hash = (hash ⊻ (hash >> 29)) * PRIME_3
    return hash ⊻ (hash >> 32)
end

function digest_stripes(bytes::Ptr{UInt8}, count::Int)
    lanes = (PRIME_1 + PRIME_2, PRIME_2, UInt64(0), -PRIME_1)
    for stripe in 0:count-1
        lanes = map(mix, lanes, word(NTuple{4,UInt64}, bytes + stripe * STRIPE))
    end
    hash = sum(map(bitrotate, lanes, (1, 7, 12, 18)))
    for lane in lanes
        hash = (hash ⊻ mix(UInt64(0), lane)) * PRIME_1 + PRIME_4
    end
    return hash
end

mix(lane::UInt64, input::UInt64) = bitrotate(lane + input * PRIME_2, 31) * PRIME_1
word(::Type{T}, bytes::Ptr{UInt8}) where {T} = unsafe_load(Ptr{T}(bytes))
