"""Compares two programs call by call, each in its own process.

1. The programs take turns. After each call a `child` waits, and sends its results' checksums.
2. `lockstep` pairs the calls. If the checksums are the same, both go on.
3. Otherwise each sends an `outline` of its call. For one program that ran twice, `repeats` finds
   the cause in those. Two programs save their calls, and `judging` compares the recordings.
"""
