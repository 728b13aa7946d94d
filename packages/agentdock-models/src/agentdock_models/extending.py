"""What a driver for another provider is written with. It is apart, since it loads the HTTP client."""

from .assembler import Assembler
from .driver import Driver
from .failures import provider_error
from .http import Endpoint
from .metering import Tokens

__all__ = ["Assembler", "Driver", "Endpoint", "Tokens", "provider_error"]
