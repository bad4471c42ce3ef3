"""Reading and writing data files for the command line.

To add a file format, add a module to `formats/` and an entry to `FORMATS` in
`formats/__init__.py`, whose docstring lists the steps.

Reading: `sources` resolves paths to files, and `formats` opens each as a `table.Table` that yields
batches of rows. `header`, `cells`, `labels`, `totals` and `predicted_class` parse and validate
them, and `join` adds labels from other files. `loader`, `timed_loader` and `arrays` (for `.npy`)
collect the batches into the `dataset.Dataset` or the timed sample that a command uses.

Writing: `writer` copies the input files with new columns appended.
"""
