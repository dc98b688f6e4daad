"""Confining a run's network, by one of two routes.

netns    `layer` makes a namespace with no uplink; `setup` gives it stand-in addresses;
         `resolver` makes lookups end there; `listeners` is the gateway's front end
notify   `layer` installs `filters`; in init, `reader` reads each call; in the gateway's
         process `connector` makes it, and `router` decides where TCP may go
"""
