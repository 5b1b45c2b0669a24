// Collectives by NCCL. The library is opened at first use, so that heed starts without it.
#include "core/error.h"
#include "train/ranks/channel.h"
#include "train/ranks/process_group.h"

#ifdef HEED_NCCL_LIBRARY

#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>

#include "core/stream.h"

namespace heed {
namespace {

// By its bare name the loader finds the copy of a loaded module or environment, and then its own paths.
void* library() {
  static void* const opened = [] {
    void* found = dlopen("libnccl.so.2", RTLD_LAZY);
    return found != nullptr ? found : dlopen(HEED_NCCL_LIBRARY, RTLD_LAZY);
  }();
  return opened;
}

void* symbol(const char* name) {
  require(library() != nullptr,
          "several GPUs need NCCL, and libnccl.so.2 cannot be opened; add its folder to LD_LIBRARY_PATH");
  void* found = dlsym(library(), name);
  require(found != nullptr, "this NCCL has no ", name, "; heed needs version 2.13 or later");
  return found;
}

#define HEED_FROM_NCCL(name) reinterpret_cast<decltype(&::name)>(symbol(#name))

std::string& advice() {
  static auto* const text = new std::string;  // The watchdog may read it while the process exits.
  return *text;
}

std::string fault_text(ncclResult_t result) {
  return message("NCCL failed: ", HEED_FROM_NCCL(ncclGetErrorString)(result), ". ",
                 HEED_FROM_NCCL(ncclGetLastError)(nullptr), advice());
}

void check(ncclResult_t result) {
  if (result == ncclRemoteError || result == ncclSystemError) sleep(kSecondsToNameARank);
  if (result != ncclSuccess) throw Error(fault_text(result));
}

// The communicator lasts until the process exits. Destroying it waits for the node's other ranks and for
// every graph that holds it, at a time when nothing watches them any more.
class Nccl : public Collectives {
 public:
  explicit Nccl(Channel& channel) : rank_(channel.place().rank), ranks_(channel.place().size) {
    advice() = advice_for_nccl(channel.place(), gpu_count());
    ncclUniqueId id = {};
    if (rank_ == 0) check(HEED_FROM_NCCL(ncclGetUniqueId)(&id));
    channel.agree({id.internal, sizeof(id.internal)}).copy(id.internal, sizeof(id.internal));
    channel.with_timeout("the start of NCCL",
                         [&] { check(HEED_FROM_NCCL(ncclCommInitRank)(&communicator_, ranks_, id, rank_)); });
    // A network that fails leaves the kernels waiting, and only this call tells.
    channel.watch_also([communicator = communicator_, ask = HEED_FROM_NCCL(ncclCommGetAsyncError)] {
      ncclResult_t state = ncclSuccess;
      ask(communicator, &state);
      return state == ncclSuccess || state == ncclInProgress ? "" : fault_text(state);
    });
  }

  void all_reduce(const Tensor& x) override { combine(x, ncclSum); }
  void all_max(const Tensor& x) override { combine(x, ncclMax); }

  void reduce_scatter(const std::vector<Tensor>& parts) override {
    const Tensor& own = parts[rank_];
    if (are_even(parts)) {
      return check(HEED_FROM_NCCL(ncclReduceScatter)(parts[0].raw(), own.raw(), own.count(), ncclFloat32,
                                                     ncclSum, communicator_, current_stream()));
    }
    as_one_group(parts, [this](const Tensor& x, int root) {
      check(HEED_FROM_NCCL(ncclReduce)(x.raw(), x.raw(), x.count(), ncclFloat32, ncclSum, root, communicator_,
                                       current_stream()));
    });
  }

  void all_gather(const std::vector<Tensor>& parts) override {
    const Tensor& own = parts[rank_];
    if (!are_even(parts))
      return as_one_group(parts, [this](const Tensor& x, int root) { send_from(root, x); });
    check(HEED_FROM_NCCL(ncclAllGather)(own.raw(), parts[0].raw(), own.bytes(), ncclUint8, communicator_,
                                        current_stream()));
  }

  void broadcast(const Tensor& x) override { send_from(0, x); }

 private:
  // NCCL's reduce-scatter and all-gather take only equal parts that follow each other.
  static bool are_even(const std::vector<Tensor>& parts) {
    return parts.end() == std::ranges::adjacent_find(parts, [](const Tensor& x, const Tensor& next) {
             return next.bytes() != x.bytes() || next.raw() != static_cast<char*>(x.raw()) + x.bytes();
           });
  }

  void as_one_group(const std::vector<Tensor>& parts,
                    const std::function<void(const Tensor&, int)>& call) const {
    check(HEED_FROM_NCCL(ncclGroupStart)());
    for (int root = 0; root < ranks_; ++root) {
      if (parts[root].count() > 0) call(parts[root], root);
    }
    check(HEED_FROM_NCCL(ncclGroupEnd)());
  }

  void send_from(int root, const Tensor& x) {
    check(HEED_FROM_NCCL(ncclBroadcast)(x.raw(), x.raw(), x.bytes(), ncclUint8, root, communicator_,
                                        current_stream()));
  }

  void combine(const Tensor& x, ncclRedOp_t how) {
    check(HEED_FROM_NCCL(ncclAllReduce)(x.data<float>(), x.raw(), x.count(), ncclFloat32, how, communicator_,
                                        current_stream()));
  }

  int rank_, ranks_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Collectives> connect_collectives(Channel& channel, Device device) {
  require(device == Device::cuda,
          "several ranks need a GPU each, but run.device is cpu; set it to auto, or start one rank");
  return std::make_unique<Nccl>(channel);
}

std::string nccl_version() {
  int code = 0;
  if (library() == nullptr || HEED_FROM_NCCL(ncclGetVersion)(&code) != ncclSuccess) return "";
  return message(code / 10000, '.', code / 100 % 100, '.', code % 100);
}

}  // namespace heed

#else

std::unique_ptr<heed::Collectives> heed::connect_collectives(Channel& /*channel*/, Device /*device*/) {
  refuse(
      "several GPUs need NCCL, and this build of heed has none; install it and build again, as "
      "docs/install.md says");
}

std::string heed::nccl_version() { return ""; }

#endif

int heed::visible_gpus() { return gpu_count(); }
void heed::use_gpu(int index) { select_gpu(index); }
