#include "train/step/engine.h"

#include <array>
#include <map>
#include <optional>

#include "core/allocator.h"
#include "core/log.h"
#include "core/stream.h"
#include "data/loader.h"
#include "kernels/fp8.h"
#include "kernels/map.h"
#include "train/step/schedule.h"
#include "train/step/train_step.h"

namespace heed {
namespace {

constexpr int64_t kMostQueued = 2;

// The host's side of a step that is queued. It is reused only once that step has finished.
struct QueuedStep {
  explicit QueuedStep(Device device)
      : random_state(Tensor::pinned({3}, DType::i64, device)),
        numbers(Tensor::pinned({AdamW::kNumbers}, DType::f32, device)),
        stop_votes(Tensor::pinned({1}, DType::f32, device)),
        start(device),
        end(device) {}

  Tensor random_state, numbers, stop_votes;
  Event start, end;
  std::vector<std::pair<Event, Event>> waits;  // before and after the arrival of each pass
};

// A kernel moves a few bytes of pinned memory sooner than the GPU's copy engine starts.
Tensor seen_by(Device device, const Tensor& pinned) {
  return Tensor::borrow(pinned.raw(), pinned.shape(), pinned.strides(), pinned.dtype(), device);
}

// A split's passes. A graph is bound to the addresses that its feed fills, so the two stay together.
struct Passes {
  Passes(const Dataset& data, const BatchSchedule& rounds, int64_t workers, Device device)
      : count(rounds.passes()),
        first_example(rounds.begin()),
        feed(data, rounds, workers, device),
        any(device),
        last(device) {}

  int64_t count;
  int64_t first_example;
  DeviceLoader feed;
  CudaGraph any;
  CudaGraph last;  // in training, the one that also updates
};

}  // namespace

struct Engine::State {
  State(Config settings, const Hardware& hardware, const ModelSpec& model_spec, Purpose purpose)
      : config(std::move(settings)),
        device(hardware.device),
        group(hardware.group),
        stream(device),
        on_stream(stream),
        plan(plan_memory(config, hardware, model_spec, purpose)),
        network(lasting_network(hardware, model_spec, purpose)),
        totals(Tensor::empty({2 + model_spec.sums}, DType::f32, device)),
        host_totals(Tensor::pinned({2 + model_spec.sums}, DType::f32, device)),
        queue{QueuedStep(device), QueuedStep(device)} {}

  TrainStep lasting_network(const Hardware& hardware, const ModelSpec& model_spec, Purpose purpose) {
    config.model.recompute = plan.recompute;
    const AllocatorScope scope(lasting);
    return {config, hardware, model_spec, purpose};
  }

  void run(CudaGraph& replay, const std::function<void()>& work, bool ends_step = false) {
    group.note_progress(ends_step);
    const AllocatorScope scope(passing);
    if (!network.is_steady()) return work();
    replay.run(work);
  }

  Config config;
  Device device;
  ProcessGroup group;
  Stream stream;
  StreamScope on_stream;
  Pool lasting;
  Pool passing;  // only for tensors that die within a pass: every graph overwrites these blocks
  MemoryPlan plan;
  TrainStep network;
  Tensor totals, host_totals;
  std::array<QueuedStep, kMostQueued> queue;
  int64_t queued = 0;  // the steps up to this one have been queued
  int64_t finished = 0;
  std::optional<Passes> training;
  std::map<const Dataset*, Passes> evaluations;
};

Engine::Engine(const Config& config, const Hardware& hardware, const ModelSpec& model_spec, Purpose purpose)
    : state_(std::make_unique<State>(config, hardware, model_spec, purpose)) {
  const TransformerOptions& model = config.model;
  const Shape sides = {model.width, model.mlp_width, model.attention_width(),
                       2 * model.kv_heads * model.head_size()};
  if (hardware.fp8 && purpose == Purpose::training &&
      std::ranges::any_of(sides, [](int64_t side) { return side % kFp8Multiple != 0; })) {
    warn(message(
        "some layers stay in bf16: fp8 needs the widths of the model, its MLP and its heads together to be "
        "multiples of ",
        kFp8Multiple));
  }
}

Engine::~Engine() {
  try {
    synchronize(state_->device);  // Queued steps still use the buffers.
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call that met this failure has reported it
  }
}

const MemoryPlan& Engine::plan() const { return state_->plan; }
const Model& Engine::model() const { return state_->network.model(); }

Device Engine::device() const { return state_->device; }

int64_t Engine::peak_memory_bytes() const {
  return state_->lasting.reserved_bytes(state_->device) + state_->passing.reserved_bytes(state_->device) +
         state_->network.scratch_bytes();
}

NamedTensors Engine::weights() const {
  const Parameters& parameters = state_->network.parameters();
  return parameters.views(parameters.master());
}

NamedTensors Engine::optimizer_state() const { return state_->network.optimizer_state(); }

void Engine::weights_changed() { state_->network.parameters().refresh_working_copy(); }

void Engine::gather_state() {
  if (state_->group.size == 1) return;
  state_->network.gather_state();
  synchronize(state_->device);
}

void Engine::share_state(Purpose purpose) {
  if (state_->group.size == 1) return;
  state_->group.meet();  // A GPU that waits for rank 0 to read its files would spin.
  state_->network.share_state(purpose);
  synchronize(state_->device);
}

void Engine::start_training(const Dataset& data, int64_t steps_done) {
  State& s = *state_;
  s.network.restore_scales();
  s.queued = s.finished = steps_done;
  const BatchSchedule rounds = {.examples = s.config.train.batch,
                                .pass_size = s.plan.pass_size,
                                .training = true,
                                .seed = s.config.run.seed,
                                .first_round = steps_done,
                                .rank = s.group.rank,
                                .ranks = s.group.size};
  s.training.emplace(data, rounds, s.config.data.workers, s.device);
}

void Engine::queue_step(bool wants_to_stop) {
  State& s = *state_;
  if (!s.training || s.queued - s.finished >= kMostQueued) throw Error("no step can be queued now");
  Passes& passes = *s.training;
  QueuedStep& step = s.queue[s.queued % kMostQueued];
  std::ranges::copy(
      std::array<int64_t, 3>{static_cast<int64_t>(s.config.run.seed), s.queued, passes.first_example},
      step.random_state.data<int64_t>());
  step.start.record();
  s.network.begin_step(seen_by(s.device, step.random_state),
                       learning_rate(s.config.optimizer, s.queued + 1, s.config.train.steps), wants_to_stop);
  for (int64_t pass = 1; pass <= passes.count; ++pass) {
    if (std::ssize(step.waits) < pass) step.waits.emplace_back(Event(s.device), Event(s.device));
    step.waits[pass - 1].first.record();
    const Batch& batch = passes.feed.next();
    step.waits[pass - 1].second.record();
    if (pass < passes.count) {
      s.run(passes.any, [&] { s.network.train_pass(batch); });
    } else {
      s.run(
          passes.last, [&] { s.network.last_pass(batch); }, true);
    }
  }
  copy(seen_by(s.device, step.numbers), s.network.step_numbers());
  if (s.group.size > 1) copy(seen_by(s.device, step.stop_votes), s.network.stop_votes());
  step.end.record();
  ++s.queued;
}

StepResult Engine::finish_step() {
  State& s = *state_;
  if (s.finished == s.queued) throw Error("no step is queued");
  const QueuedStep& step = s.queue[s.finished % kMostQueued];
  step.end.synchronize();
  const auto& numbers = *static_cast<const StepNumbers*>(step.numbers.raw());
  ++s.finished;
  double waited = 0;
  for (const auto& [asked, arrived] : step.waits) waited += arrived.milliseconds_since(asked);
  return {.step = s.finished,
          .loss = numbers.loss,
          .count = numbers.counted,
          .lr = learning_rate(s.config.optimizer, s.finished, s.config.train.steps),
          .grad_norm = numbers.grad_norm,
          .milliseconds = step.end.milliseconds_since(step.start),
          .waited_milliseconds = waited,
          .skipped = numbers.skipped != 0 && numbers.diverged == 0,
          .diverged = numbers.diverged != 0,
          .stop_wanted = s.group.size > 1 && *step.stop_votes.data<float>() != 0};
}

Evaluation Engine::evaluate(const Dataset& data) {
  State& s = *state_;
  // Passes of the training size reuse training's blocks of memory.
  const BatchSchedule rounds = {
      .examples = data.size(), .pass_size = s.plan.pass_size, .rank = s.group.rank, .ranks = s.group.size};
  Passes& passes =
      s.evaluations.try_emplace(&data, data, rounds, s.config.data.workers, s.device).first->second;
  // Summed here, in double: a split may hold more targets than fp32 can count.
  std::vector<double> sums(s.totals.size(0));
  for (int64_t pass = 0; pass < passes.count; ++pass) {
    const Batch& batch = passes.feed.next();
    s.run(passes.any, [&] { s.network.evaluation_pass(s.totals, batch); });
    s.host_totals.copy_from(s.totals);
    synchronize(s.device);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += s.host_totals.data<float>()[i];
  }
  sums = s.group.sum(std::move(sums));
  return {sums[0] / sums[1], static_cast<int64_t>(sums[1]), {sums.begin() + 2, sums.end()}};
}

void Engine::with_scratch(const std::function<void()>& work) {
  Pool scratch;
  const AllocatorScope scope(scratch);
  work();
  synchronize(state_->device);
}

}  // namespace heed
