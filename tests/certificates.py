"""A private certificate authority for the test brokers."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def issue(name, authority=None):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer, issuer = (authority[0], authority[1].subject) if authority else (key, subject)
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=not authority, path_length=None), critical=True)
    signs_certificates = x509.KeyUsage(True, False, False, False, False, not authority, False, False, False)
    for extension in (
        signs_certificates,
        x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    return key, builder.sign(signer, hashes.SHA256())


def write_certificates(directory):
    authority = issue("ca")
    for name, (_, certificate) in {"ca": authority, "other-ca": issue("other-ca")}.items():
        (directory / f"{name}.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    for name in ("server", "client"):
        key, certificate = issue(name, authority)
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (directory / f"{name}.pem").write_bytes(private + certificate.public_bytes(Encoding.PEM))
