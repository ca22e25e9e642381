"""A certificate for this agent alone. Nodes have only the CA's, so the supervisor's TLS vouches for this one."""

from __future__ import annotations

import datetime
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from nccl_supervisor.agent.keeping.files import MemoryFile


def make(agent: str) -> tuple[ssl.SSLContext, bytes]:
    """A server's context, and its certificate as PEM. The key touches no disk, and ends with the process."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, agent)])
    # No clock of a node can be too far off for these dates.
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *dates)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    file = MemoryFile(0)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    os.write(file.fd, secret + certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"/proc/self/fd/{file.fd}")
    return context, certificate
