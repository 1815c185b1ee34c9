from .base.errors import CalibError, DamagedDataError
from .base.notices import warn
from .base.options import Options
from .base.runtime import Runtime
from .contracts.conventions import CONVENTIONS, Convention
from .contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signal, Signals
from .contracts.engine import Flow, Loop
from .contracts.format import Format, Place, Reader
from .contracts.guidance import Overlap
from .contracts.model import Embedder, Feed, Model, ModelOptions, Moment
from .contracts.observation import Observation
from .contracts.processor import Processor, Size
from .contracts.sample import Inputs, Sample, Segment, runs, token_rows
from .contracts.sampler import Pick, Pool, Sampler
from .contracts.simulator import Environment, Simulator, SimulatorOptions
from .contracts.tensor_index import TensorIndex, Use
from .files.arrays import StoredArray, widened
from .files.checkpoint import Checkpoint
from .files.compact import PackedArray
from .files.documents import read_text
from .files.source import Source
from .nn.blocks import BlockType
from .nn.decoder import Decoder, causal_after, kv_cache, llama_config
from .nn.flow import FlowNetwork, TimeEmbedding, at_step
from .nn.network import Network
from .nn.packed import PackedLinear
from .nn.tensors import Tensors, places_of, spread, take
from .plugins.datasets.images import decode_rgb
from .plugins.samplers.episodes import EpisodeSampler
from .policy.feed import PolicyFeed, chunk_from
from .policy.model import PolicyModel
from .policy.needs import any_cameras, named_cameras, require_width
from .policy.robot_feed import RobotFeed
from .policy.weights import read_tensor
from .processing.lerobot import LeRobotFiles
from .processing.normalization import Normalizer
from .processing.resizing import letterbox, resize
from .processing.robot import RobotProcessor
from .processing.text import Vocabulary
from .quantize.ggml import InputStatistics, decode, gram_matrix, round_matrix
from .quantize.ggml.grid import Grid
from .quantize.method import Method, Statistics
from .quantize.target import Target

__all__ = [
    "CONVENTIONS",
    "BlockType",
    "CalibError",
    "Checkpoint",
    "Convention",
    "DamagedDataError",
    "Dataset",
    "DatasetOptions",
    "Decoder",
    "Embedder",
    "Environment",
    "Episode",
    "EpisodeSampler",
    "Feed",
    "Flow",
    "FlowNetwork",
    "Format",
    "Grid",
    "Index",
    "InputStatistics",
    "Inputs",
    "LeRobotFiles",
    "Loop",
    "Method",
    "Model",
    "ModelOptions",
    "Moment",
    "Network",
    "Normalizer",
    "Observation",
    "Options",
    "Overlap",
    "PackedArray",
    "PackedLinear",
    "Pick",
    "Place",
    "PolicyFeed",
    "PolicyModel",
    "Pool",
    "Processor",
    "Reader",
    "RobotFeed",
    "RobotProcessor",
    "Runtime",
    "Sample",
    "Sampler",
    "Segment",
    "Signal",
    "Signals",
    "Simulator",
    "SimulatorOptions",
    "Size",
    "Source",
    "Statistics",
    "StoredArray",
    "Target",
    "TensorIndex",
    "Tensors",
    "TimeEmbedding",
    "Use",
    "Vocabulary",
    "any_cameras",
    "at_step",
    "causal_after",
    "chunk_from",
    "decode",
    "decode_rgb",
    "gram_matrix",
    "kv_cache",
    "letterbox",
    "llama_config",
    "named_cameras",
    "places_of",
    "read_tensor",
    "read_text",
    "require_width",
    "resize",
    "round_matrix",
    "runs",
    "spread",
    "take",
    "token_rows",
    "warn",
    "widened",
]
