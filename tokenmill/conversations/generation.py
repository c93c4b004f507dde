"""What is learned, in a template that says so itself with `{% generation %}` marks."""

from .marks import Layout, Place, UncertainError


def marked_edges(layout: Layout, turns: list[int], wanted: list[int]) -> list[Place]:
    """The edges of the `wanted` turns, of all the assistant's `turns`, where the template has generation marks."""
    edges = layout.generation_edges
    blocks = list(zip(edges[::2], edges[1::2], strict=False))
    chosen: list[Place] = []
    for number, (start, end) in enumerate(blocks):
        owners = {piece.message for piece in layout.pieces[start[0] : end[0]]}
        if strangers := owners.difference(turns):
            raise UncertainError(f"the template's generation marks cover message {min(strangers) + 1}")
        if not owners and len(blocks) == len(turns):
            owners = {turns[number]}
        if not owners:  # it holds only the template's own text, and goes with the turn beside it
            first = layout.pieces[start[0] - 1].message if start[0] else 0
            last = layout.pieces[end[0]].message if end[0] < len(layout.pieces) else turns[-1]
            owners = {turn for turn in turns if first <= turn <= last}
        if owners.issubset(wanted):
            chosen += [start, end]
        elif not owners.isdisjoint(wanted):
            raise UncertainError("one of the template's generation blocks may belong to either of two turns")
    if chosen[::2] == chosen[1::2]:
        raise UncertainError("the template's generation marks cover nothing of it")
    return chosen
