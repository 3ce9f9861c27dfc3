"""TLS credentials: make temporary ones, and pass them on to workers and clients."""

import functools
import ssl
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal

import dask.config
from distributed import Security

#: The contents of one role's ``ca_file``, ``cert`` and ``key``.
Keys = Mapping[str, str | None]
#: The subject of the certificates that we make.
_COMMON_NAME = "dask-drmaa"


def resolve(security: Security | bool) -> Security:
    """Return the credentials that ``security=`` stands for."""
    if isinstance(security, Security):
        return security
    if security:
        return _temporary()
    return for_every_role(None, None, None)


def _temporary() -> Security:
    """Make a key and a certificate for one cluster.

    ``Security.temporary`` is slower, and fails on a node whose clock is a second behind.
    """
    # Workers import this module too, and these imports would slow their start.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _COMMON_NAME)])
    now = datetime.now(timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
        .decode()
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return for_every_role(certificate, certificate, private.decode())


def for_every_role(authority: str | None, cert: str | None, key: str | None) -> Security:
    """Return credentials in which clients, workers and the scheduler share one key."""
    roles = {
        f"tls_{role}_{part}": value
        for role in ("client", "scheduler", "worker")
        for part, value in {"cert": cert, "key": key}.items()
    }
    return Security(require_encryption=bool(cert), tls_ca_file=authority, **roles)


def of_client(keys: Keys) -> Security:
    """Return a client's credentials from what ``of_role`` has returned."""
    return for_every_role(keys.get("ca_file"), keys.get("cert"), keys.get("key"))


def uses_tls(security: Security) -> bool:
    config = security.get_tls_config_for_role("scheduler")
    return bool(config["ca_file"] and config["cert"])


def of_role(security: Security, role: str) -> dict[str, str | None]:
    """Return the contents of ``ca_file``, ``cert`` and ``key``, which work on any host."""
    config = security.get_tls_config_for_role(role)
    return {name: _contents(config[name]) for name in ("ca_file", "cert", "key")}


def for_workers(security: Security) -> dict[str, Any]:
    """Return the workers' credentials as Dask configuration.

    The client's key is left out, so that ``Client(address)`` in a task looks up the key for that
    address. If none is found, the client tries ``contexts_of_this_job``.
    """
    mine = of_role(security, "worker")
    tls = {
        "ca-file": mine["ca_file"],
        "ciphers": security.get_tls_config_for_role("worker")["ciphers"],
        "worker": {"cert": mine["cert"], "key": mine["key"]},
    }
    return {
        "distributed": {"comm": {"tls": tls, "require-encryption": security.require_encryption}}
    }


def is_in_our_job() -> bool:
    """Return whether this process has a job's configuration, with the workers' key."""
    return bool(dask.config.get("drmaa-job", None))


@functools.cache
def contexts_of_this_job() -> list[ssl.SSLContext]:
    """Return a context with the workers' key, if this process is in one of our jobs."""
    if not is_in_our_job():
        return []
    context = Security().get_connection_args("worker")["ssl_context"]
    return [context] if context else []


def context_for(keys: Keys, side: Literal["client", "listener"]) -> ssl.SSLContext:
    """Return a TLS context with these keys."""
    return _context(keys.get("ca_file"), keys.get("cert"), keys.get("key"), side)


@functools.lru_cache(maxsize=16)
def _context(authority: str | None, cert: str | None, key: str | None, side: str) -> ssl.SSLContext:
    security = for_every_role(authority, cert, key)
    make: Any = security.get_listen_args if side == "listener" else security.get_connection_args
    context: ssl.SSLContext = make("client")["ssl_context"]
    return context


@functools.lru_cache(maxsize=16)
def key_id(context: ssl.SSLContext) -> str | None:
    """Return the serial number of the context's certificate if we have made it, or else None."""
    authorities: list[Any] = context.get_ca_certs()
    if [each["subject"] for each in authorities] == [((("commonName", _COMMON_NAME),),)]:
        return str(authorities[0]["serialNumber"])
    return None


def _contents(value: str | None) -> str | None:
    """Return the text of a credential that is given as a path or as text."""
    if value is None or "\n" in value:
        return value
    try:
        return Path(value).read_text()
    except FileNotFoundError:  # it may be on the nodes alone
        return value
