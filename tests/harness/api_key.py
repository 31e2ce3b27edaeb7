"""An API key on every call of a `Server`'s stubs."""

import grpc


class _WithKey(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, key):
        self._metadata = [("authorization", f"Bearer {key}")]

    def intercept_unary_unary(self, proceed, details, request):
        return proceed(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_unary_unary


def use_key(server, key):
    """It lasts until the server's next start. Uploads do not get it."""
    server.connect(grpc.intercept_channel(server.channel, _WithKey(key)))
    return server
