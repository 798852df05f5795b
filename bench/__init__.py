"""Measures tensorferry beside its peers: `python -m bench --help`.

To add a row, write a function under `rows/` and list it in `rows.ROWS`. Most rows are one call of
`race.race`, which takes a `work.Work`, a `links.Link` for each side, and a load from `sides`.
Name it in a marker of docs/benchmarks.md, and `--record` writes its figures there.
"""
