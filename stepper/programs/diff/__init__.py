"""Compares two programs call by call, each in its own process.

1. The programs take turns. After each call a `child` sends its results' checksums, and waits.
2. `lockstep` pairs the calls. If the checksums are the same, both go on.
3. Otherwise each sends an `Outline` of its call. For one program that ran twice, `causes` finds
   the cause in those. Two programs save their calls, and `judge` compares the recordings.
"""
