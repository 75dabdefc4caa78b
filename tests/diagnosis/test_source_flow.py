"""Where the names in a file say that a drawn value can go."""

import ast
import textwrap

import pytest

from bisect_repro.source.flow import Flow
from bisect_repro.source.outline import Outline

pytestmark = pytest.mark.quick


def reach_of_draw(source):
    lines = textwrap.dedent(source).splitlines()
    start = next(number for number, line in enumerate(lines, 1) if "draw(" in line)
    return Flow(Outline(ast.parse("\n".join(lines))), start, "draw").reach(), len(lines)


REACHES_THE_LAST_LINE = {
    "assignment": "x = draw()\ny = x + 1\nmodel(y)",
    "append": "rows = []\nrows.append(draw())\nmodel(rows)",
    "shuffle": "random.draw(rows)\nmodel(rows)",
    "slice": "image[draw():] = 0\nmodel(image)",
    "condition": "if draw() < 0.5:\n    x = x.flip(1)\nmodel(x)",
    "body of a condition": "keep = draw() < 0.5\nif keep:\n    model(x)",
    "skipped step": "for x in rows:\n    if draw() < 0.1:\n        continue\n    model(x)",
    "return": "def noise():\n    return draw()\nmodel(noise())",
    "argument": "train(draw(), 3)\ndef train(scale, steps):\n    model(scale)",
    "attribute": "class A:\n    def a(self):\n        self.order = draw()\n    def b(self):\n        model(self.order)",
    "its own field": "config = {'scale': draw(), 'steps': 3}\nmodel(config['scale'])",
    "whole record": "batch = {'x': draw()}\nmodel(**batch)",
    "option": "parser.add_argument('--noise-scale', default=draw())\nargs = parser.parse_args()\nf(args.noise_scale)",
    "data set": "class D:\n    def __getitem__(self, i):\n        return draw()\nfor x in load(D()):\n    model(x)",
    "global": "def f():\n    global x\n    x = draw()\ndef g():\n    model(x)",
    "tuple": "x, y = draw(), 1\nmodel(x)",
}
DOES_NOT = {
    "text": "name = f'run-{draw()}'\nargs = parse(name)\nmodel(args)",
    "printed": "print(draw(), x)\nmodel(x)",
    "tracker": "import wandb\nwandb.init(id=draw(), config=args)\nmodel(args.slope)",
    "other field": "config = {'id': draw(), 'slope': 0.1}\nmodel(config['slope'])",
    "other attribute": "args.run_id = draw()\nmodel(args.slope)",
    "other keyword": "args = Namespace(run_id=draw(), slope=0.1)\nmodel(args.slope)",
    "other setting": "args = Settings(run_id=draw(), slope=0.1)\nmodel(args.slope)",
    "other option": "parser.add_argument('--port', default=draw())\nargs = parser.parse_args()\nmodel(args.slope)",
    "other parameter": "train(draw(), 0.1)\ndef train(run_id, slope):\n    model(slope)",
    "call of own function": "def train(run_id, slope):\n    print(run_id)\ntrain(draw(), 0.1)",
    "same name elsewhere": "def f():\n    x = draw()\ndef g(x):\n    model(x)",
}


@pytest.mark.parametrize("way", REACHES_THE_LAST_LINE)
def test_a_value_is_followed(way):
    reach, last = reach_of_draw(REACHES_THE_LAST_LINE[way])
    assert last in reach.lines


@pytest.mark.parametrize("way", DOES_NOT)
def test_a_value_does_not_spread_to_its_neighbours(way):
    reach, last = reach_of_draw(DOES_NOT[way])
    assert (last in reach.lines, reach.leaves_file) == (False, False)


def test_text_made_from_a_value_is_a_weak_link():
    reach, last = reach_of_draw("path = f'part{draw()}.npy'\nmodel(load(path))")
    assert (last in reach.lines, last in reach.weakly) == (False, True)


def test_what_goes_to_callers_in_other_files():
    assert reach_of_draw("def noise():\n    return draw()")[0].returned
    assert not reach_of_draw("def name():\n    return f'run-{draw()}'")[0].returned
    stored = "class D:\n def a(self):\n  self.order = draw()\n def __getitem__(self, i):\n  return self.order"
    assert reach_of_draw(stored)[0].leaves_file


def test_an_argument_of_an_own_function_is_reached_on_its_own_line_only():
    reach, last = reach_of_draw("def update(loss):\n    loss.backward()\nnoise = draw()\nupdate(model(x + noise))")
    assert (reach.in_arguments, last in reach.lines) == ({last}, False)
