"""The order in which a run does things. Every policy is a handler's."""
