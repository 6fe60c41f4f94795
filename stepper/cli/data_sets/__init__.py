"""`--feeds FOLDER`: one question asked of many inputs, here or on Dask's workers.

`files` lists the inputs and gives each to a function, `verdicts` sums up what comes back, and
`workers` and `parcels` take the work to other processes and machines.
"""
