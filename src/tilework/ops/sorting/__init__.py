"""A stable counting sort of routes by expert. Route number `token * k + slot` is a token's visit to one."""
