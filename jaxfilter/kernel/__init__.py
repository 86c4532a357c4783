"""`fuse(f)` equals `f`, but runs as one machine kernel. Nothing here knows of filters."""

from jaxfilter.kernel.fusion import fuse, rarely
from jaxfilter.kernel.routes import Route, disabled, explain

__all__ = ["Route", "disabled", "explain", "fuse", "rarely"]
