from metaopt.meta.compile.member import Compile

__all__ = ["Compile"]
