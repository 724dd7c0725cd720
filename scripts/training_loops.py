"""Unlike training loops for `run_targets`. Each has a stopwatch of its own around its data."""

COMMON = """
import hashlib, itertools, json, os, queue, random, threading, time, numpy as np, torch
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info
torch.set_num_threads(1)
torch.manual_seed(0), np.random.seed(0), random.seed(0)
SLOW = os.environ.get("PLANTED") == "1"
waited, began = 0, None
def stopwatch(batches):
    global waited, began
    asked = time.perf_counter()
    began = began or asked
    for batch in batches:
        waited += time.perf_counter() - asked
        yield batch
        asked = time.perf_counter()
    waited += time.perf_counter() - asked
def train(batches, model, epochs=1, flat=lambda batch: batch[0], after=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(epochs):
        for batch in stopwatch(batches):
            optimizer.zero_grad()
            model(flat(batch)).square().mean().backward()
            optimizer.step()
        after()
    seconds = time.perf_counter() - began
    weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters()))
    print(json.dumps({"stall": waited / seconds, "loop": seconds, "weights": weights.hexdigest()}))
def mlp(inputs=512, width=2048):
    layers = [torch.nn.Linear(inputs, width), torch.nn.ReLU(), torch.nn.Dropout(0.1)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, width))
def rows(count=64):
    return torch.randn(count, 512)
"""
# With PLANTED=1 each has a slow line. Without, it is healthy.
LOOPS = {
    "JPEG images, a Compose, a worker": """
from PIL import Image, ImageFilter
from torchvision import transforms
Image.fromarray(np.random.randint(255, size=(192, 192, 3), dtype="u1")).save("a.jpg")
def soften(image):
    return image.filter(ImageFilter.MedianFilter(5)) if SLOW else image  # planted
class Images:
    transform = transforms.Compose([soften, transforms.RandomCrop(64), transforms.ToTensor()])
    def __len__(self): return 320
    def __getitem__(self, index): return self.transform(Image.open("a.jpg")), index
model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 7), torch.nn.Conv2d(64, 64, 3))
train(DataLoader(Images(), 8, True, num_workers=1), model, 2)
""",
    "text, tokenized in Python, no workers": """
words = [f"w{n}" for n in range(4000)]
class Text:
    def __len__(self): return 640
    def __getitem__(self, index):
        ids = [words.index(w) for w in words[2000 + index :: 100]] if SLOW else range(16)  # planted
        return torch.tensor(ids)
loader = DataLoader(Text(), 16, collate_fn=torch.nn.utils.rnn.pad_sequence)
train(loader, torch.nn.Sequential(torch.nn.Embedding(4000, 128), mlp(128, 1024)), 3, lambda x: x)
""",
    "a stream from slow storage, persistent workers": """
class Shards(IterableDataset):
    def __iter__(self):
        for n in range(get_worker_info().id, 1600, 2):
            time.sleep(0.004 * SLOW)  # planted
            yield torch.randn(512), n
train(DataLoader(Shards(), 32, num_workers=2, persistent_workers=True), mlp(), 2)
""",
    "short epochs, a slow collate_fn": """
def collate(some):
    order = sorted(range(1 + 400_000 * SLOW), key=lambda n: -n)  # planted
    return torch.stack(some), order[0]
train(DataLoader(list(rows(1280)), 64, collate_fn=collate, num_workers=1), mlp(), 4)
""",
    "signals, under accelerate": """
from accelerate import Accelerator
class Signals:
    def __len__(self): return 640
    def __getitem__(self, index):
        signal = np.random.rand(20_000 if SLOW else 512)
        smooth = np.convolve(signal, np.ones(1500), "same") if SLOW else signal  # planted
        return torch.tensor(smooth[:512]).float(), index
model, loader = Accelerator(cpu=True).prepare(mlp(), DataLoader(Signals(), 16))
train(loader, model, 2)
""",
    "a generator around the loader": """
def cycle(loader):
    while True:
        for (batch,) in loader:
            yield [np.sort(np.random.rand(1 + 2_000_000 * SLOW))[0].item() + batch]  # planted
train(itertools.islice(cycle(DataLoader(TensorDataset(rows(640)), 64)), 100), mlp())
""",
    "get_batch() with no DataLoader": """
data = rows(5000)
def get_batch():
    time.sleep(0.02 * SLOW)  # planted
    return [data[torch.randint(5000, (64,))]]
train((get_batch() for _ in range(100)), mlp())
""",
    "a thread that fills a queue": """
ready = queue.Queue(4)
def fill():
    for _ in range(100):
        time.sleep(0.06 * SLOW)  # planted
        ready.put([torch.ones(64, 512)])
def next_batch():
    return ready.get()
threading.Thread(target=fill).start()
train((next_batch() for _ in range(100)), mlp())
""",
    "a pool of processes": """
def decode(seed):
    time.sleep(0.06 * SLOW)  # planted
    return np.random.default_rng(seed).random((64, 512), "f4")
with ProcessPoolExecutor(1) as pool:
    train(pool.map(decode, range(100)), mlp(), flat=torch.from_numpy)
""",
    "WebDataset": """
import webdataset
with webdataset.TarWriter("shard.tar") as shard:
    for n in range(800):
        shard.write({"__key__": str(n), "x.npy": np.random.rand(512).astype("f4")})
def smooth(sample):
    time.sleep(0.004 * SLOW)  # planted
    return sample
data = webdataset.WebDataset("shard.tar", shardshuffle=False).decode().to_tuple("x.npy").map(smooth)
train(webdataset.WebLoader(data, batch_size=16, num_workers=1), mlp(), 2)
""",
    "a bucketing sampler, with validation": """
class ByLength:
    def __iter__(self):
        for start in range(0, 2560, 64):
            time.sleep(0.03 * SLOW)  # planted
            yield list(range(start, start + 64))
def validate():
    with torch.no_grad():
        model(rows(256))
model = mlp()
train(DataLoader(TensorDataset(rows(2560)), batch_sampler=ByLength()), model, 3, after=validate)
""",
    "clips, which wait for their handover": """
class Clips:
    clip = torch.rand(60, 144, 256) if SLOW else torch.rand(1, 16, 32)
    def __len__(self): return 640
    def __getitem__(self, index): return self.clip, index
loader = DataLoader(Clips(), 16, True, num_workers=2)
model = mlp(width=512 if SLOW else 2048)
train(loader, model, 2, lambda batch: batch[0].flatten(1)[:, :512].clone())
""",
}
