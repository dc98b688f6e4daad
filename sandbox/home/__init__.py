"""A run's private home, on the disk. `sandbox.policy.home` has planned it.

store        where homes are kept, and their locks
pruning      removing those that are no longer used
folder       changing a home that a run can write, without following its links
furnishing   the part of a run that fills its home, and gives it back
settings     fitting an agent's settings to one project
logins       keeping an agent's login the same inside and outside
gitsettings  git's identity and harmless settings
caches       making fetched dependencies usable
"""
