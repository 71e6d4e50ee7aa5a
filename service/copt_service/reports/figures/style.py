"""How each method looks. Its colour follows from its name alone, so it is the same in every figure of every report."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from copt_service.reports.groups import Variant, by

# Okabe and Ito's colours, extended so that any two stay 15 apart in CIELAB under each of the three dichromacies.
# No set this large is easy for everyone, so markers differ too.
METHODS = {
    "copt-ail": ("#D55E00", "o"),
    "ail": ("#0072B2", "s"),
    "policy-pretrained-ail": ("#009E73", "^"),
    "bc": ("#555555", "D"),
    "iq-learn": ("#E69F00", "v"),
    "ppil": ("#CC79A7", "P"),
    "filter": ("#56B4E9", "<"),
    "hype": ("#552266", ">"),
    "dac": ("#662200", "p"),
    "sqil": ("#AACC77", "h"),
    "csil": ("#9988FF", "d"),
    "expert": ("#000000", "*"),
}
# A user's own method never takes the colour of the four that it is most often compared with.
OTHER_COLOURS = [colour for colour, _ in list(METHODS.values())[4:-1]] + ["#4433AA", "#AA5533", "#88CC99", "#885588"]
MARKERS = "os^Dv<>Pphd*"
SHADES = [(0, 0.0), (0, 0.45), (255, 0.45), (0, 0.75), (255, 0.22), (0, 0.22)]
DASHES = [(), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2), (3, 1, 1, 1, 1, 1)]


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str
    dashes: tuple[float, ...]
    hollow: bool

    @property
    def point(self) -> dict[str, Any]:
        face = "white" if self.hollow else self.colour
        return {"color": self.colour, "marker": self.marker, "markerfacecolor": face, "linestyle": "none"}

    @property
    def line(self) -> dict[str, Any]:
        return self.point | {"linestyle": (0, self.dashes) if self.dashes else "-"}


Styles = dict[Variant, Style]


def styles(variants: Iterable[Variant]) -> Styles:
    """NAME-paper has NAME's colour and hollow markers. A method's settings differ in shade, dashes and marker."""
    families = by(lambda variant: variant.method.removesuffix("-paper"), sorted(set(variants)))
    found: Styles = {}
    taken: set[tuple[str, str, bool]] = set()
    for name in sorted(families, key=lambda name: [*METHODS, name].index(name)):
        code = zlib.crc32(name.encode())
        colour, first = METHODS.get(name) or (OTHER_COLOURS[code % len(OTHER_COLOURS)], MARKERS[code % len(MARKERS)])
        for place, variant in enumerate(families[name]):
            paper = variant.method != name
            marker = next((m for m in first + MARKERS if (colour, m, paper) not in taken), first)
            taken.add((colour, marker, paper))
            shade = _shade(colour, sum(other.method == variant.method for other in families[name][:place]))
            found[variant] = Style(shade, marker, DASHES[max(place, paper) % len(DASHES)], paper)
    return found


def _shade(colour: str, place: int) -> str:
    """The colour itself, then in turn darker and lighter forms of it."""
    towards, share = SHADES[place % len(SHADES)]
    return "#" + bytes(round(part + share * (towards - part)) for part in bytes.fromhex(colour[1:])).hex().upper()
