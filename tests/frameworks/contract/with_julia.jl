# The contract's program in Julia. tests/frameworks/test_contract.py says what each fault must do.

using BisectRepro, Random

fault = ARGS[1]
run = BisectRepro.start()
Random.seed!(0)
weights = parameters!(run, (hidden = randn(16, 8), head = randn(2, 16)))
mean = zeros(8)

for step in 0:4
    now = step == 2 ? fault : ""
    batch = randn(Xoshiro(step), 8, 12)
    now == "rng" && rand()
    now == "data" && (batch = batch[:, end:-1:1])
    now == "state" && (global mean = 0.9 * mean + fill(0.1, 8))
    data!(run, "batch", batch)
    state!(run, "mean", mean)

    centred = batch - repeat(mean, 1, 12)
    hidden = weights.hidden * centred * (now == "layer" ? 1.001 : 1.0)
    record!(run, "hidden", hidden; inputs = (x = centred, w = weights.hidden))
    mask = map(round, rand(16, 12))
    dropped = record!(run, "dropout", map(*, hidden, mask); inputs = (x = hidden, p = 0.5))

    error = weights.head * dropped * 0.01
    back = map(*, permutedims(weights.head) * error, mask)
    gradients = gradients!(run, (hidden = back * permutedims(centred), head = error * permutedims(dropped)))
    global weights = (hidden = weights.hidden - 0.01 * gradients.hidden, head = weights.head - 0.01 * gradients.head)
    global mean = state!(run, "mean", 0.9 * mean + 0.1 * batch[:, 1])
    step!(run, weights)
end
println("result ", bytes2hex(reinterpret(UInt8, [vec(weights.hidden); vec(weights.head)])))
