"""The owner: its folder of keys, its record of actions, and the actions themselves."""
