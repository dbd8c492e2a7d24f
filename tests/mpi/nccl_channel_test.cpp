// A simulation: the NCCL channel and its supervisor over the stand-ins of simulated_nccl.h.
#include <ATen/ops/full.h>

#include <future>
#include <thread>

#include "comm/nccl/channel.h"
#include "support/transfer_blocks.h"
#include "tests/mpi/harness.h"
#include "tests/mpi/simulated_nccl.h"

namespace seqweave::test {
namespace {

using namespace std::chrono_literals;
using comm::nccl::Supervisor;

constexpr auto kPatience = 180s;
constexpr auto kImpatience = 1s;

struct Rank {
  Rank(Network& network, int number, Supervisor::Seconds timeout)
      : rank(number),
        host(network, number),
        nccl(std::make_shared<SimulatedNccl>(network, number)),
        supervisor(std::make_shared<Supervisor>(
            timeout, [this](const std::string& error) { unheard.set_value(error); })) {}

  void connect() {
    channel = comm::nccl::connect(host, {.group = "sequence",
                                         .device = c10::kCPU,
                                         .supervisor = supervisor,
                                         .open = [&](c10::Device) { return nccl; }});
  }

  /// Sends this rank's number to each peer, and returns where theirs will arrive.
  Tensors trade(int ulysses_size, const std::vector<int>& peers) {
    detail::Messages messages{.sends = {}, .receives = {}, .ulysses_size = ulysses_size};
    Tensors received;
    for (const int peer : peers) {
      messages.sends.push_back({peer, at::full({1}, rank, at::kInt), "numbers"});
      received.push_back(at::full({1}, -1, at::kInt));
      messages.receives.push_back({peer, received.back(), "numbers"});
    }
    channel->start(messages)->wait();
    return received;
  }

  void close() {
    channel.reset();
    supervisor.reset();
  }

  int rank;
  SimulatedHost host;
  std::promise<std::string> unheard;
  std::shared_ptr<SimulatedNccl> nccl;
  std::shared_ptr<Supervisor> supervisor;
  std::unique_ptr<detail::DataChannel> channel;
};

void simulate(int ranks, Supervisor::Seconds timeout, const std::function<void(Rank&)>& play) {
  Network network(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Rank own(network, rank, timeout);
      EXPECT_NO_THROW(play(own)) << "rank " << rank;
    });
  }
}

class SimulatedChannel : public OneRank {
 protected:
  void SetUp() override {
    if (device().is_cuda()) GTEST_SKIP() << "has no use for a GPU";
    OneRank::SetUp();
  }
};

TEST_F(SimulatedChannel, Connects4096RanksAndTheirUlyssesGroupsAndRings) {
  simulate(4096, kPatience, [](Rank& own) {
    own.connect();
    const Tensors received = own.trade(64, {own.rank ^ 1, own.rank ^ 2048});
    own.close();
    EXPECT_EQ(received[0].item<int>(), own.rank ^ 1);
    EXPECT_EQ(received[1].item<int>(), own.rank ^ 2048);
    EXPECT_EQ(own.nccl->destroyed, 3);
  });
}

TEST_F(SimulatedChannel, GreetsAllPeersOnceAndThenSendsUlyssesBeforeRing) {
  simulate(8, kPatience, [](Rank& own) {
    own.connect();
    own.trade(2, {});
    own.trade(2, {own.rank ^ 4, own.rank ^ 2, own.rank ^ 1});
    const decltype(own.nccl->exchanges) expected{{2, 1}, {4, 3}, {2, 1}, {4, 2}};
    EXPECT_EQ(own.nccl->exchanges, expected);
    expect_error([&] { own.trade(2, {own.rank ^ 3}); }, {"outside its Ulysses group and ring"});
  });
}

TEST_F(SimulatedChannel, CapsOnlyALayersCommunicatorsAndSharesThoseOfTheSameRanks) {
  simulate(4, kPatience, [](Rank& own) {
    own.connect();
    for (const int ulysses_size : {0, 4, 1}) own.trade(ulysses_size, {own.rank ^ 1});
    ASSERT_EQ(own.nccl->communicators.size(), 2);
    EXPECT_EQ(own.nccl->communicators[0].most_blocks, 0);
    EXPECT_EQ(own.nccl->communicators[1].most_blocks, kTransferBlocks);
  });
}

TEST_F(SimulatedChannel, ARankThatCannotStartRaisesOnAllAtOnce) {
  simulate(3, kPatience, [](Rank& own) {
    own.nccl->failing_call = "new_id";
    expect_error<std::runtime_error>([&] { own.connect(); },
                                     {own.rank == 0 ? "out of luck" : "failed on rank 0"});
    EXPECT_TRUE(own.nccl->communicators.empty());
  });
}

TEST_F(SimulatedChannel, ARankThatFailsToConnectTimesTheOthersOut) {
  for (const char* call : {"join", "split", "exchange"}) {
    simulate(3, kImpatience, [&](Rank& own) {
      if (own.rank == 1) own.nccl->failing_call = call;
      expect_error(
          [&] {
            own.connect();
            own.trade(3, {});
          },
          {"connecting NCCL", own.rank == 1 ? "out of luck" : "waited 1 s"});
      own.close();
      EXPECT_EQ(own.nccl->aborted, std::ssize(own.nccl->communicators)) << call;
      EXPECT_EQ(own.nccl->destroyed, 0);
    });
  }
}

TEST_F(SimulatedChannel, AFailedTransferIsAbortedOnlyOnceTheCallerHasTheError) {
  for (const bool is_reported : {false, true}) {
    simulate(2, kImpatience, [&](Rank& own) {
      own.connect();
      own.trade(2, {});
      if (own.rank == 1) return;
      own.trade(2, {1});
      if (is_reported) own.nccl->failing_call = "is_ready";
      while (!own.supervisor->has_failed()) std::this_thread::sleep_for(10ms);
      EXPECT_EQ(own.nccl->aborted, 0);
      for (const int ulysses_size : {2, 0}) {
        expect_error([&] { own.trade(ulysses_size, {1}); },
                     {"the transfer of numbers", is_reported ? "out of luck" : "waited 1 s"});
      }
      own.close();
      EXPECT_EQ(own.nccl->aborted, 2);
    });
  }
}

TEST_F(SimulatedChannel, AFailedTransferThatNoCallRaisesGoesToTheLastResort) {
  simulate(2, kImpatience, [](Rank& own) {
    own.connect();
    if (own.rank == 1) return;
    own.trade(0, {1});
    EXPECT_NE(own.unheard.get_future().get().find("waited 1 s"), std::string::npos);
    EXPECT_EQ(own.nccl->aborted, 0);
  });
}

TEST_F(SimulatedChannel, ACallThatBlocksGoesToTheLastResort) {
  simulate(1, kImpatience, [](Rank& own) {
    const auto block = [&] { own.unheard.get_future().wait(); };
    const auto call = [&] {
      own.supervisor->run({"model", 0, "a test"}, block, [] { return true; });
    };
    expect_error(call, {"waited 1 s for the others in a test"});
  });
}

TEST_F(SimulatedChannel, ACaptureNeitherConnectsNorIsWatched) {
  simulate(2, kPatience, [](Rank& own) {
    own.connect();
    own.nccl->captures = true;
    expect_error([&] { own.trade(2, {}); }, {"cannot connect while a CUDA graph"});
    if (own.rank == 0) own.trade(0, {1});
    own.close();
    EXPECT_EQ(own.nccl->destroyed, 1);
  });
}

}  // namespace
}  // namespace seqweave::test
