"""From a conversation to ids and a loss mask.

`template.py` renders it, in `sandbox.py`. `rendering.py` says which of that text is learned: `marks.py` finds the
messages in it, and then `generation.py` follows the template's own marks, or `turns.py` finds each turn's edges by
`probes.py`. `encoding.py` makes ids and mask, and `literals.py` keeps a message's special tokens as text.
"""
