"""TLS credentials: make temporary ones, and pass them on to workers and clients."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import distributed.client
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security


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
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dask-drmaa")])
    now = datetime.now(timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=3650))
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


def of_client(keys: Mapping[str, str | None]) -> Security:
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
    """Return the workers' credentials as Dask configuration. Clients in tasks use it too."""
    mine = of_role(security, "worker")
    pair = {"cert": mine["cert"], "key": mine["key"]}
    tls = {
        "ca-file": mine["ca_file"],
        "ciphers": security.get_tls_config_for_role("worker")["ciphers"],
        "worker": pair,
        "client": pair,
    }
    return {
        "distributed": {"comm": {"tls": tls, "require-encryption": security.require_encryption}}
    }


@contextlib.contextmanager
def lent_to_clients(security: Security, *addresses: str) -> Iterator[None]:
    """Let ``Client(address)`` in this process connect without credentials of its own."""
    addresses += tuple(address.replace("//127.0.0.1:", "//localhost:") for address in addresses)
    lent = _lent()
    lent.update(dict.fromkeys(addresses, security))
    try:
        yield
    finally:
        for address in addresses:
            if lent.get(address) is security:  # a newer cluster may have the port by now
                del lent[address]


@functools.cache
def _lent() -> dict[str, Security]:
    """Patch Dask's security loader, once, and return the credentials that it finds by address.

    Dask's setting ``security-loader`` would displace the user's own, and reach the workers.
    """
    lent: dict[str, Security] = {}
    usual: Any = distributed.client._maybe_call_security_loader
    distributed.client._maybe_call_security_loader = lambda url: lent.get(url) or usual(url)
    return lent


def _contents(value: str | None) -> str | None:
    """Return the text of a credential that is given as a path or as text."""
    if value is None or "\n" in value:
        return value
    try:
        return Path(value).read_text()
    except FileNotFoundError:  # it may be on the nodes alone
        return value
