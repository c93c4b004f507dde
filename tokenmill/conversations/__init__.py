"""These modules turn a conversation into ids and a loss mask, or refuse it if the template would lose some of it.

`template.py` runs a chat template. `marks.py` finds the messages in its output, and what is missing there. `turns.py`
finds where each answer starts and ends. `rendering.py` puts those together, and `encoding.py` makes ids of the result.
"""
