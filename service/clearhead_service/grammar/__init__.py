"""Structured output: a JSON schema becomes a token bitmask for each step, through llguidance.

Start at compiler.py. `GrammarCompiler` passes a schema through these stages, in order:

1. document.py        checks its size and resolves its references
2. normalizer.py      rewrites it into the subset that llguidance enforces exactly
     formats.py         the pattern of each `format`
3. cost.py            estimates llguidance's memory and work, and rejects a schema that exceeds a limit
     expansion.py       the size of its intersections
     patterns.py        the size of its regular expressions' automata
4. satisfiability.py  rejects or repairs the parts on which llguidance would fail during generation
5. matcher.py         compiles the result, and computes the bitmasks of each sequence

All stages read schemas with keywords.py, and enforce their limits with limits.py.
"""
