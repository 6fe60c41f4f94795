"""Finds the NaNs and Infs that matter. Start reading at `check`.

An origin is a node that makes a NaN or an Inf of inputs that do not bring it. It matters if the
call's results change when it is repaired, that is, given a finite number in its place.
"""
