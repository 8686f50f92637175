support_sources += files(
  'credentials.c',
  'handshake.c',
  'hmac.c',
  'key_file.c',
  'keyring.c',
  'socket.c',
)
support_sources += openssl.found() ? files('aead.c', 'openssl.c', 'tls.c') : files('openssl_absent.c')
