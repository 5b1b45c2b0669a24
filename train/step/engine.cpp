#include "train/step/engine.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/log.h"
#include "data/files/output_file.h"
#include "kernels/fp8.h"
#include "kernels/map.h"

namespace heed {
namespace {

// A kernel moves a few bytes of pinned memory sooner than a DMA transfer starts.
Tensor seen_by(Device device, const Tensor& pinned) {
  return Tensor::borrow(pinned.raw(), pinned.shape(), pinned.strides(), pinned.dtype(), device);
}

}  // namespace

Engine::QueuedStep::QueuedStep(Device device)
    : random_state(Tensor::pinned({3}, DType::i64, device)),
      numbers(Tensor::pinned({StepGuard::kNumbers}, DType::f32, device)),
      stop_votes(Tensor::pinned({1}, DType::f32, device)),
      start(device),
      end(device) {}

Engine::Engine(const Config& config, const Hardware& hardware, const ModelSpec& spec, Purpose purpose)
    : config_(config),
      device_(hardware.device),
      group_(hardware.group),
      stream_(device_),
      on_stream_(stream_),
      plan_(plan_memory(config, hardware, spec, purpose)),
      step_(lasting_step(hardware, spec, purpose)),
      totals_(Tensor::empty({2 + spec.sums}, DType::f32, device_)),
      host_totals_(Tensor::pinned({2 + spec.sums}, DType::f32, device_)),
      queue_{QueuedStep(device_), QueuedStep(device_)} {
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
    synchronize(device_);   // Queued steps still use the buffers.
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call that met this failure has reported it
  }
}

TrainStep Engine::lasting_step(const Hardware& hardware, const ModelSpec& spec, Purpose purpose) {
  config_.model.recompute = plan_.recompute;
  config_.train.pieces = plan_.pieces;
  const AllocatorScope scope(lasting_);
  return {config_, hardware, spec, purpose};
}

void Engine::run(CudaGraph& graph, const std::function<void()>& work, bool ends_step) {
  group_.note_progress(ends_step);
  const AllocatorScope scope(passing_);
  if (!step_.is_steady()) return work();
  graph.run(work);
}

int64_t Engine::peak_memory_bytes() const {
  return lasting_.reserved_bytes(device_) + passing_.reserved_bytes(device_) + step_.scratch_bytes();
}

void Engine::start_training(const Dataset& data, int64_t steps_done) {
  step_.restore_scales();
  queued_ = finished_ = steps_done;
  const BatchSchedule schedule = {.examples = config_.train.batch,
                                  .pass_size = plan_.pass_size,
                                  .training = true,
                                  .seed = config_.run.seed,
                                  .first_round = steps_done,
                                  .rank = group_.rank,
                                  .ranks = group_.size};
  training_.emplace(data, schedule, config_.data.workers, device_);
}

void Engine::queue_step(bool wants_to_stop) {
  if (!training_ || queued_ - finished_ >= kQueuedSteps) throw Error("no step can be queued now");
  use_average(false);
  Passes& passes = *training_;
  QueuedStep& step = queue_[queued_ % kQueuedSteps];
  const std::array random_state = {static_cast<int64_t>(config_.run.seed), queued_, passes.schedule.begin()};
  std::ranges::copy(random_state, step.random_state.data<int64_t>());
  step.start.record();
  step_.begin(seen_by(device_, step.random_state),
              learning_rate(config_.optimizer, queued_ + 1, config_.train.steps), wants_to_stop);
  for (int64_t pass = 1; pass <= passes.schedule.passes(); ++pass) {
    if (std::ssize(step.waits) < pass) step.waits.emplace_back(Event(device_), Event(device_));
    step.waits[pass - 1].first.record();
    const Batch& batch = passes.loader.next();
    step.waits[pass - 1].second.record();
    const bool is_last = pass == passes.schedule.passes();
    const auto work = [&] { is_last ? step_.last_pass(batch) : step_.train_pass(batch); };
    run(is_last ? passes.last : passes.any, work, is_last);
  }
  copy(seen_by(device_, step.numbers), step_.numbers());
  if (group_.size > 1) copy(seen_by(device_, step.stop_votes), step_.stop_votes());
  step.end.record();
  ++queued_;
}

StepResult Engine::finish_step() {
  if (finished_ == queued_) throw Error("no step is queued");
  const QueuedStep& step = queue_[finished_ % kQueuedSteps];
  step.end.synchronize();
  const auto& numbers = *static_cast<const StepNumbers*>(step.numbers.raw());
  ++finished_;
  double waited = 0;
  for (const auto& [asked, arrived] : step.waits) waited += arrived.milliseconds_since(asked);
  return {.step = finished_,
          .loss = numbers.loss,
          .count = numbers.counted,
          .lr = learning_rate(config_.optimizer, finished_, config_.train.steps),
          .grad_norm = numbers.grad_norm,
          .milliseconds = step.end.milliseconds_since(step.start),
          .waited_milliseconds = waited,
          .skipped = numbers.skipped != 0 && numbers.diverged == 0,
          .diverged = numbers.diverged != 0,
          .stop_wanted = group_.size > 1 && *step.stop_votes.data<float>() != 0};
}

void Engine::use_average(bool wanted) {
  if (std::exchange(uses_average_, wanted) != wanted) step_.optimizer().swap_with_average();
}

Evaluation Engine::evaluate(const Dataset& data, const TakeResults& take) {
  // Passes of the training size reuse training's blocks of memory.
  const BatchSchedule schedule = {
      .examples = data.size(), .pass_size = plan_.pass_size, .rank = group_.rank, .ranks = group_.size};
  Passes& passes =
      evaluations_.try_emplace(&data, data, schedule, config_.data.workers, device_).first->second;
  // Summed here, in double: a split may hold more targets than fp32 can count.
  std::vector<double> sums(totals_.size(0));
  constexpr std::chrono::seconds kLongestSilence(10);
  auto last_word = std::chrono::steady_clock::now();
  for (int64_t pass = 0; pass < passes.schedule.passes(); ++pass) {
    if (const auto now = std::chrono::steady_clock::now(); now - last_word > kLongestSilence) {
      note(message("Scored ", 100 * pass / passes.schedule.passes(), "% of ", data.size(), " examples"));
      last_word = now;
    }
    const Batch& batch = passes.loader.next();
    if (take) {
      const AllocatorScope scope(passing_);
      take(batch, step_.evaluation_pass(totals_, batch).results);
    } else {
      run(passes.any, [&] { step_.evaluation_pass(totals_, batch); });
    }
    host_totals_.copy_from(totals_);
    synchronize(device_);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += host_totals_.data<float>()[i];
  }
  sums = group_.sum(std::move(sums));
  return {sums[0] / sums[1], static_cast<int64_t>(sums[1]), {sums.begin() + 2, sums.end()}, &data};
}

void Engine::with_model(const std::function<void(const LoadedModel&)>& work) {
  Pool scratch;
  const AllocatorScope scope(scratch);
  const Tape pause(Tape::Mode::paused);
  work({step_.model(), device_, plan_.pass_size});
  synchronize(device_);
}

StreamedTensors Engine::weights_for_inference() const {
  StreamedTensors all = uses_average_ ? StreamedTensors() : step_.optimizer().average();
  all.merge(weights());
  return all;
}

StreamedTensors Engine::frozen_weights() const {
  StreamedTensors all = weights();
  for (const Parameter& parameter : step_.parameters().all()) {
    if (!parameter.is_frozen) all.erase(parameter.name);
  }
  return all;
}

void Engine::with_state(const std::function<void()>& work) {
  step_.optimizer().serve(work);
  group_.meet();  // A GPU that waits for rank 0 to finish with its files would spin.
}

void Engine::share_state() {
  if (group_.size == 1) return;
  step_.share_state();
  synchronize(device_);
}

bool Engine::has_same_weights_on_all_ranks() const {
  uint32_t sum = 0;
  for (const auto& [name, weight] : step_.parameters().weights()) {
    const Tensor host = weight.to(Device::cpu);
    sum = checksum({static_cast<const char*>(host.raw()), static_cast<size_t>(host.bytes())}, sum);
  }
  return group_.is_same_on_all(std::to_string(sum));
}

}  // namespace heed
