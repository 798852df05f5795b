// The newest version of a model's weights, for any number of readers.
#ifndef FERRY_MODEL_STORE_H
#define FERRY_MODEL_STORE_H

#include "ferry/client.h"
#include "ferry/server.h"

FERRY_BEGIN_DECLS

// A store in this process, or a stand-in for one that a server has mounted. It has one owner. The
// same functions serve both, and may wait for a running publish until `deadline_ns`.
typedef struct ferry_model_store ferry_model_store;

// A local store with no version yet. On FERRY_OK the caller owns it.
FERRY_API ferry_status ferry_model_store_create(ferry_model_store **out_store, ferry_error *error);

// Stands for the store that is mounted as `name`. Sends nothing yet. `client` must outlive it.
FERRY_API ferry_status ferry_model_store_connect(ferry_client *client, const char *name,
                                                 ferry_model_store **out_store, ferry_error *error);

// Not while another thread uses it, or a server that has mounted it runs. Accepts NULL.
FERRY_API void ferry_model_store_destroy(ferry_model_store *store);

// Serves a local store as the methods "<name>.latest" and so on. Fails as `ferry_server_bind` does.
FERRY_API ferry_status ferry_model_store_mount(ferry_model_store *store, ferry_server *server,
                                               const char *name, ferry_error *error);

// Makes a copy of `weights` the newest version. Versions count from 1. `out_version` may be NULL.
FERRY_API ferry_status ferry_model_store_publish(ferry_model_store *store,
                                                 const ferry_value *weights, int64_t deadline_ns,
                                                 int64_t *out_version, ferry_error *error);

// Waits for a version above `newer_than`. After a restart any version will do: that is when
// `newer_than` is above the store's own, or when a connected store last got weights from another.
// On FERRY_OK the caller owns `*out_latest`, a tuple of the version and a copy of its weights.
FERRY_API ferry_status ferry_model_store_latest(ferry_model_store *store, int64_t newer_than,
                                                int64_t deadline_ns, ferry_value **out_latest,
                                                ferry_error *error);

// The same, but gives None instead of waiting for a version.
FERRY_API ferry_status ferry_model_store_poll(ferry_model_store *store, int64_t newer_than,
                                              int64_t deadline_ns, ferry_value **out_latest,
                                              ferry_error *error);

// Either of those two, for readers that share a connected store and must each learn of a restart.
// A reader keeps `*incarnation` beside its version. It starts as 0, and on FERRY_OK names the store
// that the reader's version is from.
FERRY_API ferry_status ferry_model_store_fetch(ferry_model_store *store, int64_t newer_than,
                                               bool may_wait, int64_t *incarnation,
                                               int64_t deadline_ns, ferry_value **out_latest,
                                               ferry_error *error);

// On FERRY_OK the caller owns `*out_stats`, a map with the "version", which is 0 before the first,
// and the "bytes" of its encoding.
FERRY_API ferry_status ferry_model_store_stats(ferry_model_store *store, int64_t deadline_ns,
                                               ferry_value **out_stats, ferry_error *error);

FERRY_END_DECLS

#endif
