"""Files behind URLs: object stores, the Hub and web servers, through fsspec."""
