"""What the fuzzers of captures and of streams put in the place of a JSON value."""

ODD = [None, True, -1, 0, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), "", "x" * 5000, "\ud800", "../../a"]
ODD += [[], {}, [[[]]], [2**40, 2**40], [0, -1], [0, 2**62], {"dtype": "object"}, "{0.__class__}"]


def replace_a_value(node, chance, words):
    """`words` mean something elsewhere in the format."""
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and chance.random() < 0.8:
        replace_a_value(node[key], chance, words)
    elif chance.random() < 0.15:
        del node[key]
    else:
        node[key] = chance.choice(ODD + words)
