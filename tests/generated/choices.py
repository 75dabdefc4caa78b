"""What a generated program asks: which of several ways to go, and whether the change is planted here."""

import random


class Choices:
    def __init__(self, seed, planted=None):
        self.planted = planted
        self.places = []  # every place that the program offered for a change
        self.picked = []
        self._random = random.Random(seed)

    def pick(self, *options):
        """The same in both runs."""
        option = self._random.choice(options)
        self.picked.append(getattr(option, "__name__", option))
        return option

    def changed(self, place):
        if place not in self.places:
            self.places.append(place)
        return place == self.planted

    def value(self, place, usual, other):
        return other if self.changed(place) else usual
