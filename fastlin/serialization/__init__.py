"""Every name that a pickle holds, and migrations from the formats of earlier releases.

A pickle refers to public classes as `fastlin.<name>` and holds only arrays and built-in values,
under the keys in `schema`. The rest of the package can therefore be moved and renamed freely.
"""
