/* The key-value service's calls. A request's body is the key, and a value is one chunk. */
#pragma once

enum { KV_PUT, KV_GET, KV_QUIT };
enum { KV_PATIENCE_MS = 60000 };
