"""What DDP keeps in each process, and isotrain for each shard: a model's plain attributes.

All shards of a rank see the same objects. `cells` reads and writes what is in them, `walk` finds
them, and `shards` swaps their contents as the shards take turns. `saving` and `codec` put them in
checkpoints, and `leaks` looks for state that lies out of their reach.
"""
