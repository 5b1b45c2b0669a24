/* heed's kernels for any language that can call C. docs/attention.md defines the arguments.
 * Every field is 8 bytes wide, so no struct has padding. A tensor that is all zero is left out. */
#ifndef HEED_H
#define HEED_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The version goes up whenever a struct or a signature changes. New options come as new functions. */
enum { HEED_API_VERSION = 3, HEED_MAX_RANK = 8, HEED_CPU = -1 };

typedef enum { HEED_OK, HEED_WRONG_ARGUMENT, HEED_OUT_OF_MEMORY, HEED_FAILED } heed_status;
typedef enum { HEED_ABSENT, HEED_FP32, HEED_BF16, HEED_FP16, HEED_INT32, HEED_INT64, HEED_BOOL } heed_dtype;

/* A view of the caller's memory on the context's device. Strides count elements. */
typedef struct {
  void* data;
  int64_t dtype; /* a heed_dtype */
  int64_t rank;
  int64_t sizes[HEED_MAX_RANK];
  int64_t strides[HEED_MAX_RANK];
} heed_tensor;

/* Where a call runs. On a GPU it makes that device the thread's current one, queues its work and returns. */
typedef struct {
  int64_t device; /* HEED_CPU, or a GPU's index */
  void* stream;   /* a cudaStream_t */
  /* Sets *block to scratch memory on the device, or leaves it null if there is none. It is called on the
   * calling thread, and the caller frees the blocks after the call, in stream order.
   * With no function here, heed takes scratch from the system. */
  void (*allocate)(void* user, int64_t bytes, void** block);
  void* user;
} heed_context;

/* What forward and backward share. kernels/attention/softmax/attention.h gives the shapes and dtypes. */
typedef struct {
  heed_tensor q, k, v, bias, relative_bias, alibi_slopes, mask, key_lengths, documents;
  heed_tensor dropout_state; /* int64 [3]: seed, step, index of the first example */
  int64_t causal;
  int64_t window_left, window_right; /* -1: no limit */
  double scale;
  double dropout;
  int64_t deterministic;
  int64_t training; /* whether a backward call may follow */
} heed_attention_call;

typedef struct {
  heed_tensor out, lse;
  heed_attention_call call;
} heed_attention_forward_arguments;

/* Only the gradients that are present are computed. d_lse may be absent. */
typedef struct {
  heed_tensor dq, dk, dv, d_bias, d_relative_bias;
  heed_tensor d_out, d_lse, out, lse;
  heed_attention_call call;
} heed_attention_backward_arguments;

heed_status heed_attention_forward(const heed_context* context,
                                   const heed_attention_forward_arguments* arguments);
heed_status heed_attention_backward(const heed_context* context,
                                    const heed_attention_backward_arguments* arguments);

/* The same two calls with more options. */
typedef struct {
  heed_attention_call base;
  heed_tensor sinks;
  double softcap; /* 0: none */
} heed_attention_v2_call;

typedef struct {
  heed_tensor out, lse;
  heed_attention_v2_call call;
} heed_attention_v2_forward_arguments;

typedef struct {
  heed_tensor dq, dk, dv, d_bias, d_relative_bias, d_sinks;
  heed_tensor d_out, d_lse, out, lse;
  heed_attention_v2_call call;
} heed_attention_v2_backward_arguments;

heed_status heed_attention_v2_forward(const heed_context* context,
                                      const heed_attention_v2_forward_arguments* arguments);
heed_status heed_attention_v2_backward(const heed_context* context,
                                       const heed_attention_v2_backward_arguments* arguments);

/* kernels/attention/linear/lightning.h gives the shapes and dtypes. */
typedef struct {
  heed_tensor q, k, v, slopes, initial_state, documents;
  int64_t causal;
  int64_t normalize;
  double scale;
} heed_lightning_call;

/* state may be absent. */
typedef struct {
  heed_tensor out, state;
  heed_lightning_call call;
} heed_lightning_forward_arguments;

/* Only the gradients that are present are computed. d_state may be absent. */
typedef struct {
  heed_tensor dq, dk, dv, d_slopes, d_initial_state;
  heed_tensor d_out, d_state;
  heed_lightning_call call;
} heed_lightning_backward_arguments;

heed_status heed_lightning_forward(const heed_context* context,
                                   const heed_lightning_forward_arguments* arguments);
heed_status heed_lightning_backward(const heed_context* context,
                                    const heed_lightning_backward_arguments* arguments);

/* The same two calls with a decay for each token. */
typedef struct {
  heed_lightning_call base;
  heed_tensor log_decay;
} heed_lightning_v2_call;

typedef struct {
  heed_tensor out, state;
  heed_lightning_v2_call call;
} heed_lightning_v2_forward_arguments;

typedef struct {
  heed_tensor dq, dk, dv, d_slopes, d_initial_state, d_log_decay;
  heed_tensor d_out, d_state;
  heed_lightning_v2_call call;
} heed_lightning_v2_backward_arguments;

heed_status heed_lightning_v2_forward(const heed_context* context,
                                      const heed_lightning_v2_forward_arguments* arguments);
heed_status heed_lightning_v2_backward(const heed_context* context,
                                       const heed_lightning_v2_backward_arguments* arguments);

/* The gated delta rule. kernels/attention/gated/gated.h gives the shapes and dtypes. */
typedef struct {
  heed_tensor q, k, v, beta, log_decay, initial_state, documents;
  double scale;
} heed_delta_call;

/* state may be absent. */
typedef struct {
  heed_tensor out, state;
  heed_delta_call call;
} heed_delta_forward_arguments;

/* Only the gradients that are present are written. d_state may be absent. */
typedef struct {
  heed_tensor dq, dk, dv, d_beta, d_log_decay, d_initial_state;
  heed_tensor d_out, d_state;
  heed_delta_call call;
} heed_delta_backward_arguments;

heed_status heed_delta_forward(const heed_context* context, const heed_delta_forward_arguments* arguments);
heed_status heed_delta_backward(const heed_context* context, const heed_delta_backward_arguments* arguments);

/* A value for each axis of the tensors' grid; the rest are not read. */
typedef struct {
  int64_t window[3], dilation[3], stride[3], causal[3];
} heed_neighborhood;

/* kernels/attention/neighborhood/neighborhood.h gives the shapes and dtypes, here and below. */
typedef struct {
  heed_tensor q, k, v, relative_bias, dropout_state;
  heed_neighborhood neighborhood;
  double scale;
  double dropout;
  int64_t deterministic;
} heed_neighborhood_call;

typedef struct {
  heed_tensor out, lse;
  heed_neighborhood_call call;
} heed_neighborhood_forward_arguments;

/* Only the gradients that are present are computed. d_lse may be absent. */
typedef struct {
  heed_tensor dq, dk, dv, d_relative_bias;
  heed_tensor d_out, d_lse, out, lse;
  heed_neighborhood_call call;
} heed_neighborhood_backward_arguments;

/* The unfused pair. Each is also the other's gradient. */
typedef struct {
  heed_tensor out, q, k, relative_bias;
  heed_neighborhood neighborhood;
  double unused; /* what the slots past the end of a causal window get */
} heed_neighborhood_scores_arguments;

typedef struct {
  heed_tensor out, table, weights, x;
  heed_neighborhood neighborhood;
  int64_t to_keys;
} heed_neighborhood_sum_arguments;

heed_status heed_neighborhood_forward(const heed_context* context,
                                      const heed_neighborhood_forward_arguments* arguments);
heed_status heed_neighborhood_backward(const heed_context* context,
                                       const heed_neighborhood_backward_arguments* arguments);
heed_status heed_neighborhood_scores(const heed_context* context,
                                     const heed_neighborhood_scores_arguments* arguments);
heed_status heed_neighborhood_sum(const heed_context* context,
                                  const heed_neighborhood_sum_arguments* arguments);

/* The fused calls with one more option. */
typedef struct {
  heed_neighborhood_forward_arguments base;
  double softcap; /* 0: none */
} heed_neighborhood_v2_forward_arguments;

typedef struct {
  heed_neighborhood_backward_arguments base;
  double softcap;
} heed_neighborhood_v2_backward_arguments;

heed_status heed_neighborhood_v2_forward(const heed_context* context,
                                         const heed_neighborhood_v2_forward_arguments* arguments);
heed_status heed_neighborhood_v2_backward(const heed_context* context,
                                          const heed_neighborhood_v2_backward_arguments* arguments);

/* Why this thread's last unsuccessful call failed. Valid until its next one. */
const char* heed_last_error(void);
int heed_api_version(void);
int heed_has_cuda(void); /* whether this build holds the GPU kernels */

#ifdef __cplusplus
}
#endif
#endif
