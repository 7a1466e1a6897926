"""Runs that are made from recorded episodes. Each is an ordinary run, whose episodes begin late."""
